"""The cost model: how long a call takes when its dearest items are divided by tokens, and the others shared out.

It is plain arithmetic on numbers that all ranks have agreed, so they choose alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .call import Call
from .inspect.items import GRID, Items, assign_items
from .rates import Rates
from .strategies.sequence_parallel.partition import along_segments

# Fitted to `scripts/grid.py` on an H100.
EFFICIENCY = 0.6  # of a large matrix product's rate, over a whole block
OUTSIDE = 0.15  # the work before and after the blocks, as a part of that in their linear layers
IDLE = 8  # a block's time on the device for no tokens at all, in launches
LAUNCHES, DIVIDED_LAUNCHES = 60, 90  # the host's time for a block outside a CUDA graph

EVEN = 1.05  # the busiest rank's load over the mean, up to which dividing can't pay for its exchanges


class Size(NamedTuple):
    """Of one item, in what its tokens are proportional to."""

    units: int
    frames: int


class TowerProfile(NamedTuple):
    """What a trial has seen of a tower."""

    tokens_per_unit: float
    blocks: int
    flops_per_token: int  # in the blocks' linear layers
    flops_per_pair: int  # of a query and a key, in the blocks whose attention has no windows
    by_frame: bool  # the frames of a clip do not attend to each other
    key_width: int  # a token's keys and values, in elements
    exchanges: int  # the blocks that gather them in any case
    exchanges_within_frames: int  # those that do only if a frame or an item is cut
    width: int
    outputs: int  # the blocks whose tokens every rank needs


class Setting(NamedTuple):
    rates: Rates
    world_size: int
    dtype: torch.dtype
    graphed: int  # up to so many items replay a CUDA graph
    graphed_divided: int


def sizes_of(call: Call, items: Items) -> tuple[Size, ...]:
    if items.table:
        return tuple(Size(math.prod(own), own[0] if items.table == GRID else 1) for own in items.extents)
    return (Size(call.pixels.shape[1:].numel(), 1),) * len(items)


def spread_evenly(costs: Sequence[int], world_size: int, most: float = EVEN) -> bool:
    return max(
        sum(costs[item] for item in share) for share in assign_items(costs, world_size)
    ) * world_size <= most * sum(costs)


@functools.lru_cache(1024)
def to_divide(work: TowerProfile, setting: Setting, sizes: tuple[Size, ...]) -> tuple[int, ...]:
    """The items that are best divided, ascending: none, all, or a few of the dearest."""
    dearest_first = sorted(range(len(sizes)), key=lambda item: (sizes[item].units, item), reverse=True)
    ordered = [sizes[item] for item in dearest_first]

    def seconds(count: int) -> float:
        return _divided(work, setting, ordered[:count]) + _shared(work, setting, ordered[count:], len(sizes) > 1)

    return tuple(sorted(dearest_first[: min([*range(min(len(sizes), setting.world_size)), len(sizes)], key=seconds)]))


def _shared(work: TowerProfile, setting: Setting, sizes: Sequence[Size], is_gathered: bool) -> float:
    if not sizes:
        return 0
    times = []
    for share in assign_items([size.units for size in sizes], setting.world_size):
        linear, attention = _arithmetic(work, setting, [sizes[item] for item in share])
        launches = 0 if len(share) <= setting.graphed else LAUNCHES
        times.append(_overlapped(work, setting, linear * (1 + OUTSIDE) + attention, 0, launches))
    busiest = max(sizes[0].units, sum(size.units for size in sizes) / setting.world_size)
    return max(times) + is_gathered * _gather(work, setting, busiest * setting.world_size, work.outputs * work.width)


def _divided(work: TowerProfile, setting: Setting, sizes: Sequence[Size]) -> float:
    if not sizes:
        return 0
    units = sum(size.units for size in sizes)
    if min(size.units for size in sizes) * work.tokens_per_unit < 2 * setting.world_size:
        return math.inf
    linear, attention = _arithmetic(work, setting, sizes)
    frames = [length for size in sizes for length in _frames(work, size)]
    exchanges = work.exchanges + (0 if along_segments(frames, setting.world_size) else work.exchanges_within_frames)
    link = exchanges * _gather(work, setting, units, work.key_width)
    link += work.outputs * _gather(work, setting, units, work.width)
    launches = 0 if len(sizes) <= setting.graphed_divided else DIVIDED_LAUNCHES
    return _overlapped(work, setting, linear * OUTSIDE + (linear + attention) / setting.world_size, link, launches)


def _arithmetic(work: TowerProfile, setting: Setting, sizes: Sequence[Size]) -> tuple[float, float]:
    """The seconds that one rank would take for the linear layers, and for attention."""
    tokens = sum(size.units for size in sizes) * work.tokens_per_unit
    pairs = sum((length * work.tokens_per_unit) ** 2 for size in sizes for length in _frames(work, size))
    rate = EFFICIENCY * setting.rates.flops
    return tokens * work.flops_per_token / rate, pairs * work.flops_per_pair / rate


def _frames(work: TowerProfile, size: Size) -> list[int]:
    """The units in each part of an item that attends only to itself."""
    return [size.units // size.frames] * size.frames if work.by_frame else [size.units]


def _gather(work: TowerProfile, setting: Setting, units: float, width: int) -> float:
    gathered = units * work.tokens_per_unit * width * setting.dtype.itemsize
    return setting.rates.latency + gathered / setting.rates.bandwidth


def _overlapped(work: TowerProfile, setting: Setting, arithmetic: float, link: float, launches: int) -> float:
    """The host launches while the device works. A small kernel takes its least time, and a large one little more."""
    launch = work.blocks * setting.rates.launch
    return max(math.hypot(arithmetic, IDLE * launch) + link, launches * launch)
