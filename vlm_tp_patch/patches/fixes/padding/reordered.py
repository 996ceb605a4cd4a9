"""What Marlin needs of a layer with GPTQ's activation order whose inputs are sharded. It checks none of it itself.

A rank has inputs of every group. Marlin sorts them by group, and walks through them with a few groups' scales at hand.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

WINDOW, HELD_GROUPS = 512, 32  # any that many of a rank's sorted inputs have to lie within that many groups
FEWEST_OF_A_GROUP = 20  # on a rank, on average: the quotient of those, and a margin for chance
FEWEST_GROUPS = 2  # in a rank's number of inputs; for one, vLLM lays the scales out as if there were no others
TOO_SPARSE = "activation order leaves a rank too few inputs of each group for Marlin"


def obstacle(is_real: Sequence[bool], size: int, group: int) -> str | None:
    """From the counts alone. `is_real` tells a layer's inputs from their padding."""
    own, groups = len(is_real) // size, sum(is_real) // group
    if own < FEWEST_GROUPS * group:
        return "with activation order, Marlin takes wrong scales on a rank whose inputs are as few as a group's"
    reals = [sum(is_real[start : start + own]) for start in range(0, len(is_real), own)]
    is_sparse = groups >= HELD_GROUPS and any(0 < real < FEWEST_OF_A_GROUP * groups for real in reals)
    return TOO_SPARSE if is_sparse else None


def is_dense(g_idx: torch.Tensor, size: int) -> bool:
    """For the checkpoint's own order."""
    ordered = g_idx.reshape(size, -1).sort().values
    ends = (torch.arange(ordered.shape[1], device=g_idx.device) + WINDOW - 1).clamp(max=ordered.shape[1] - 1)
    return bool((ordered[:, ends] - ordered < HELD_GROUPS).all())
