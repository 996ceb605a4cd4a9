"""What can be dealt out among the ranks: a step's items, or the tiles in one call of a tower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....encoder import pytree
from ...compat.encoder_runner import Item


class Batch(NamedTuple):
    modality: str
    kind: str  # what a trial or a refusal holds for
    costs: list[int]
    encode: Callable[[list[int]], Sequence[torch.Tensor]]  # those with these numbers
    device: torch.device
    witnesses: list[int]  # those whose shared features are held against stock's, the first time


def busiest(costs: Sequence[int], shares: Sequence[Sequence[int]]) -> int:
    return max(sum(costs[number] for number in share) for share in shares)


def cost_of(item: Item) -> int:
    """The values in its input, unless the client has sent its features."""
    fields = item[1]
    if any(name.endswith("_embeds") for name in fields):
        return 0
    return sum(tensor.numel() for field in fields.values() for tensor in pytree.tensors(field.data))
