"""The two kinds of batch that the executor runs. They differ in how their items are known to be independent."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import nn

from ..telemetry.records import NO_ITEM, ONE_ITEM
from .call import Call
from .cost_model import ItemSize
from .inspect.items import GRID, Items, find_items, signature_of

Encode = Callable[[list[int]], Sequence[torch.Tensor]]  # the indices of some items -> one tensor for each


class Batch(Protocol):
    """One call of an encoder: some images, tiles, videos or audio clips, which are all called items."""

    name: str  # a modality, or the tower's method
    device: torch.device
    max_padded_size: float  # what memory allows for the busiest rank's items, times the number of ranks

    @property
    def run_stock(self) -> Callable[[], Any]:
        """Makes the same call of vLLM's own code."""

    @property
    def sizes(self) -> tuple[ItemSize, ...]: ...

    @property
    def num_items(self) -> int: ...

    @property
    def cost_key(self) -> Hashable:
        """Equal for batches that one cost model serves."""

    @property
    def skip_reason(self) -> str:
        """Why stock's code has to run it, if every rank can tell without a message."""


@dataclass
class ItemBatch:
    """Items that vLLM's contract makes independent: its encoder call returns one tensor for each."""

    name: str
    costs: Sequence[int]  # what each item's work is proportional to; 0 for precomputed embeddings
    encode: Encode  # it must not change the batch's inputs
    device: torch.device
    run_stock: Callable[[], Any]
    max_padded_size: float = math.inf

    @property
    def sizes(self) -> tuple[ItemSize, ...]:
        return tuple(map(ItemSize, self.costs))

    @property
    def num_items(self) -> int:
        return len(self.costs)

    @property
    def cost_key(self) -> Hashable:
        return self.name

    @property
    def skip_reason(self) -> str:
        return {0: NO_ITEM, 1: ONE_ITEM}.get(sum(map(bool, self.costs)), "")


@dataclass
class TowerBatch:
    """A call of a tower's method. Its items are guessed from the arguments, so a strategy has to validate them."""

    model: nn.Module
    call: Call
    device: torch.device
    run_stock: Callable[[], Any]
    is_warm_up: bool = False  # vLLM's profiling run: validate and capture now, while the memory is being counted
    modality: str = ""  # if the cost model is that of the enclosing ItemBatch
    max_padded_size: float = math.inf
    skip_reason = ""

    def __post_init__(self) -> None:
        self.name = self.call.method

    @cached_property
    def items(self) -> Items:
        """Raises Unsupported if the arguments can't be told apart by item."""
        return find_items(self.call)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for calls of one tower that differ only in their items' number, size and values."""
        return self.model, signature_of(self.call, self.items), *call_modes(self.model).values()

    @property
    def sizes(self) -> tuple[ItemSize, ...]:
        return sizes_of(self.call, self.items)

    @property
    def num_items(self) -> int:
        """0 unless a strategy has found the items."""
        return len(vars(self).get("items", ()))

    @property
    def cost_key(self) -> Hashable:
        return self.modality or (self.signature, self.call.pixels.device)


def sizes_of(call: Call, items: Items) -> tuple[ItemSize, ...]:
    if items.table:
        return tuple(ItemSize(math.prod(extent), extent[0] if items.table == GRID else 1) for extent in items.extents)
    return (ItemSize(call.pixels.shape[1:].numel()),) * len(items)


def call_modes(model: nn.Module) -> dict[str, bool]:
    """Return what bears on a call besides its arguments."""
    return {"training mode": model.training, "autocast": torch._C._is_any_autocast_enabled()}
