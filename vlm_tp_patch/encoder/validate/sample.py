"""Small made-up items with a real call's signature, which differ from each other as far as it allows."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..call import Call
from ..inspect.items import GRID, Items, find_items, pictures_in

BRIGHTNESS = (1.0, 8.0, 0.125)  # so that a threshold or a statistic of the batch shows
MERGES = 24  # a multiple of every usual number of patches that are merged along a side
SMALLEST_SIDE = 6  # in patches


def make_sample(call: Call, items: Items, count: int, patch: int) -> tuple[Call, Items]:
    """Return a call on `count` items with random float32 pixels. `patch` is the side of a patch in pixels, if known."""
    sample = _with_new_extents(call, items, count, patch) if items.table else _stacked(call, items, count)
    sampled = find_items(sample)
    arguments = {name: _in_float32(value) for name, value in sample.arguments.items()}
    for name in pictures_in(sample, sampled.rows):
        arguments[name] = _random_like(arguments[name], sampled.rows[name])
    return sample.with_arguments(arguments), sampled


def _stacked(call: Call, items: Items, count: int) -> Call:
    """Pick `count` of the call's items, those that differ first, and repeat them if they are too few.

    Where masks differ, the last item gets one that hides nothing: towers take another path if no item is padded.
    """
    order = list(dict.fromkeys([0, *items.unlike_first, *range(len(items))]))
    sample = items.call_for(call, [order[item % len(order)] for item in range(count)])
    for name in items.rows if items.unlike_first else ():
        mask = sample.arguments[name]
        if "attention_mask" in name and isinstance(mask, torch.Tensor):
            mask[-1] = mask.max()
    return sample


def _with_new_extents(call: Call, items: Items, count: int, patch: int) -> Call:
    """Make `count` items of different sizes. No side exceeds a real item's, as a table of positions may end there."""
    real = sorted(set(items.extents), key=math.prod)
    real = [real[0], *reversed(real[1:])]
    patch = 1 if items.table == GRID else patch
    common = math.gcd(*(side for extent in real for side in extent[-2:]))
    unit = math.gcd(common, MERGES * patch) if patch else common  # a multiple of the tower's strides
    step = unit * max(1, -(-SMALLEST_SIDE * patch // unit))
    steps = (math.gcd(4, *(extent[0] for extent in real)), step, step) if items.table == GRID else (step, step)
    extents = [
        [min(side, least * (1 + item % 3)) for side, least in zip(real[item % len(real)], steps)]
        for item in range(count)
    ]
    if items.table == GRID:
        shape = (sum(map(math.prod, extents)), *call.pixels.shape[1:])
    else:
        shape = (count, *call.pixels.shape[1:-2], *map(max, zip(*extents)))
    table = call.arguments[items.table]
    new_table = table.new_tensor(extents) if isinstance(table, torch.Tensor) else list(map(tuple, extents))
    return call.with_pixels(call.pixels.new_empty(shape)).with_arguments({items.table: new_table})


def _in_float32(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _random_like(pixels: torch.Tensor, rows: Any) -> torch.Tensor:
    if not pixels.is_floating_point():  # within the real values' range, which may index a table
        return torch.randint_like(pixels, 256 if pixels.dtype == torch.uint8 else int(pixels.max()) + 1)
    noise = torch.randn_like(pixels)
    for item, values in enumerate(noise.split(list(rows))):
        values.add_(0.3 * (-1) ** item).mul_(BRIGHTNESS[item % len(BRIGHTNESS)])
    return noise
