"""What can be dealt out among the ranks: a step's items, or the tiles in one call of a tower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....encoder import trees
from ....encoder.analysis import probe
from ...compat.encoder_runner import Item

# Two right ways of summing differ by a few hundredths after a deep tower in half precision, and a wrong weight by 1.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-3}
HALF_PRECISION_TOLERANCE = 0.15


class Batch(NamedTuple):
    modality: str
    kind: str  # what a trial or a refusal holds for
    costs: list[int]
    encode: Callable[[list[int]], Sequence[torch.Tensor]]  # those with these numbers
    device: torch.device
    witnesses: list[int]  # those whose shared features are held against stock's, the first time

    def agrees(self, outputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
        """`wanted` are the witnesses' features."""
        return all(
            probe.same(outputs[number].float(), own.float(), tolerance(own))
            for number, own in zip(self.witnesses, wanted)
        )


def tolerance(features: torch.Tensor) -> float:
    return TOLERANCES.get(features.dtype, HALF_PRECISION_TOLERANCE)


def busiest(costs: Sequence[int], shares: Sequence[Sequence[int]]) -> int:
    return max(sum(costs[number] for number in share) for share in shares)


def cost_of(item: Item) -> int:
    """The values in its input, unless the client has sent its features."""
    fields = item[1]
    if any(name.endswith("_embeds") for name in fields):
        return 0
    return sum(tensor.numel() for field in fields.values() for tensor in trees.tensors(field.data))
