"""Guesses which parts of a call's arguments belong to which image, tile or clip. Validation confirms the guess."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from ...distributed.sync import Unsupported
from .. import pytree
from ..call import Call

# Arguments with a row for each item, which say how large it is.
GRID = "grid_thw"  # frames, rows and columns of patches; the patches of all items are strung together
SIZES = "image_sizes"  # height and width; the images are padded to the largest


@dataclass(frozen=True)
class Items:
    rows: Mapping[str, Sequence[int]]  # argument -> how many of its rows each item has; others go to every rank
    extents: Sequence[tuple[int, ...]]  # for each item; empty ones if the items are stacked in one shape
    table: str = ""  # the argument that holds the extents
    unlike_first: Sequence[int] = ()  # stacked items whose masks or other side values are not the first item's

    def __len__(self) -> int:
        return len(self.extents)

    @property
    def costs(self) -> list[int]:
        return [math.prod(extent) for extent in self.extents]

    @property
    def are_unequal(self) -> bool:
        return len(set(self.extents)) > 1 or bool(self.unlike_first)

    def only(self, chosen: Sequence[int]) -> Items:
        """Return the items of `call_for(call, chosen)`."""
        rows = {name: [counts[item] for item in chosen] for name, counts in self.rows.items()}
        return Items(rows, [self.extents[item] for item in chosen], self.table)

    def call_for(self, call: Call, chosen: Sequence[int]) -> Call:
        return call.with_arguments({name: take(call.arguments[name], rows, chosen) for name, rows in self.rows.items()})


def find_items(call: Call) -> Items:
    pixels, arguments = call.pixels, call.arguments
    if not isinstance(pixels, torch.Tensor) or pixels.dim() < 2:
        raise Unsupported("its first argument is not a batch of pixels")
    table = next((name for name in (GRID, SIZES) if name in call.declared and arguments.get(name) is not None), "")
    extents = _extents(table, arguments[table]) if table else [()] * len(pixels)
    pixel_rows = [math.prod(extent) for extent in extents] if table == GRID else [1] * len(extents)
    if sum(pixel_rows) != len(pixels):
        raise Unsupported(f"{table} does not account for its pixels")

    first, *others = arguments
    rows = {first: pixel_rows}
    for name in others:
        value = arguments[name]
        if name == table or (not table and _has_a_row_each(value, len(extents))):
            rows[name] = [1] * len(extents)
        elif not all(pytree.is_constant(x) or isinstance(x, (set, torch.dtype)) for x in pytree.leaves(value)):
            raise Unsupported(f"{name} can't be told apart by item")
    if table or len(rows) == 1 or len(extents) < 2:
        return Items(rows, extents, table)
    side_values = [arguments[name] for name in rows if name not in pictures_in(call, rows)]
    return Items(rows, extents, table, sorted({item for value in side_values for item in _unlike_first(value)}))


def pictures_in(call: Call, rows: Mapping[str, Any]) -> list[str]:
    """Return the arguments that hold pixels, as opposed to sizes and masks."""
    first, *others = rows
    tensors = {name: call.arguments[name] for name in others if torch.is_tensor(call.arguments[name])}
    return [
        first,
        *(name for name, x in tensors.items() if x.is_floating_point() and x.dim() > 2 and "mask" not in name),
    ]


def _unlike_first(value: Any) -> list[int]:
    if isinstance(value, torch.Tensor):
        return (value != value[:1]).flatten(1).any(1).nonzero().flatten().tolist()
    rows = [[x.tolist() if torch.is_tensor(x) else x for x in pytree.leaves(row)] for row in value]
    return [item for item, row in enumerate(rows) if row != rows[0]]


def _extents(table: str, value: Any) -> list[tuple[int, ...]]:
    try:
        rows = value.tolist() if isinstance(value, torch.Tensor) else value
        extents = [tuple(map(int, row)) for row in rows]
    except (TypeError, ValueError, RuntimeError):
        extents = [()]
    if any(len(extent) != (3 if table == GRID else 2) or min(extent) < 1 for extent in extents):
        raise Unsupported(f"{table} is not a table of sizes")
    return extents


def _has_a_row_each(value: Any, count: int) -> bool:
    """Return whether `value` has a row for each item. A flat sequence may be layer numbers, or indices."""
    if isinstance(value, torch.Tensor):
        return value.dim() > 1 and len(value) == count
    nested = isinstance(value, (list, tuple)) and all(isinstance(row, (list, tuple, torch.Tensor)) for row in value)
    return nested and len(value) == count > 0


def signature_of(call: Call, items: Items) -> Hashable:
    """Return a key that is equal for calls that differ only in their items' number, size and values."""

    def kind(name: str, value: Any) -> Hashable:
        if name not in items.rows:
            return repr(value)
        return (value.dim(), value.dtype) if isinstance(value, torch.Tensor) else type(value).__name__

    has_clips = items.table == GRID and any(frames > 1 for frames, _, _ in items.extents)
    return call.method, has_clips, *((name, kind(name, value)) for name, value in call.arguments.items())


def take(value: Any, rows: Sequence[int], chosen: Sequence[int]) -> Any:
    """Return the part of a tensor or list for the `chosen` items, where item i has rows[i] rows.

    It is a copy, so that the full batch can still be run after an attempt that changed its input in place.
    """
    starts = [0, *accumulate(rows)]
    if list(chosen) == list(range(chosen[0], chosen[-1] + 1)):
        pieces = [value[starts[chosen[0]] : starts[chosen[-1] + 1]]]
    else:
        pieces = [value[starts[item] : starts[item + 1]] for item in chosen]
    if isinstance(value, torch.Tensor):
        return torch.cat(pieces)
    copies = [_copy(row) for piece in pieces for row in piece]
    return tuple(copies) if isinstance(value, tuple) else copies


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return [_copy(inner) for inner in value] if isinstance(value, list) else value


def assign_items(costs: Sequence[int], world_size: int) -> list[list[int]]:
    """Return each rank's items, ascending. Equal items go in runs; others largest first, to the least loaded rank."""
    if len(set(costs)) <= 1:
        ends = [-(-len(costs) * rank // world_size) for rank in range(world_size + 1)]
        return [list(range(a, b)) for a, b in zip(ends, ends[1:])]
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        rank = loads.index(min(loads))
        shards[rank].append(item)
        loads[rank] += costs[item]
    return [sorted(shard) for shard in shards]
