"""Estimates how long each strategy takes. It is arithmetic on numbers that all ranks share, so they choose alike."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ..distributed.group import Group
from . import rates
from .inspect.items import assign_items
from .rates import Rates

# Fitted to `scripts/grid.py` on an H100. A launch is `Rates.launch`.
MATMUL_EFFICIENCY = 0.6  # of a large matmul's rate, over a whole block
OUTSIDE_BLOCKS = 0.15  # the work before and after the blocks, and in their norms, as a fraction of their matmuls
MIN_BLOCK_LAUNCHES = 8  # a block's time on the device for no tokens at all
EAGER_LAUNCHES, SEQUENCE_PARALLEL_LAUNCHES = 60, 90  # the CPU's time for a block outside a CUDA graph
REPLICA_LAUNCHES = 100  # the CPU's time, for each rank, to check a replica and agree with the peers
REQUIRED_GAIN = 0.95  # of tensor parallelism's time, or else half its all-reduces: the estimate is no closer than that

MAX_SEGMENT_IMBALANCE = 1.1  # the longest part of a sequence over the mean, up to which parts end where segments do


class ItemSize(NamedTuple):
    units: int  # what the item's tokens are proportional to: patches, pixels or input values
    frames: int = 1


class TowerProfile(NamedTuple):
    """What one call has shown of a tower's arithmetic and traffic. Widths are in elements for one token."""

    tokens_per_unit: float
    blocks: int
    flops_per_token: int  # in the blocks' linear layers
    flops_per_pair: int = 0  # of a query and a key, in the blocks whose attention has no windows
    width: int = 0
    outputs: int = 1  # the blocks whose tokens every rank needs
    # For sequence parallelism:
    by_frame: bool = False  # the frames of a clip do not attend to each other
    key_width: int = 0  # keys and values together
    exchanges: int = 0  # the blocks that all-gather them in any case
    exchanges_within_frames: int = 0  # those that do only if a frame or an item is cut
    # For tensor parallelism:
    replicated_flops_per_token: int = 0  # in the linear layers that are not sharded
    all_reduces: int = 0
    all_reduce_width: int = 0  # of all of them together


class CostModel(NamedTuple):
    """Each public method returns the seconds that a strategy takes for items of these `sizes`."""

    profile: TowerProfile
    rates: Rates
    world_size: int
    dtype: torch.dtype
    max_graphed: int = 0  # up to so many items on a rank replay CUDA graphs
    max_graphed_sequence_parallel: int = 0
    has_tensor_parallel_graphs: bool = False

    def unsplit(self, sizes: Sequence[ItemSize]) -> float:
        replicated, split = self._compute(sizes)
        return self._with_launches(replicated + split, EAGER_LAUNCHES * (len(sizes) > self.max_graphed))

    def data_parallel(self, sizes: Sequence[ItemSize], shards: Sequence[Sequence[int]] = ()) -> float:
        if not sizes:
            return 0
        units = [size.units for size in sizes]
        shards = shards or assign_items(units, self.world_size)
        padded = max(max(units) * self.world_size, sum(units))
        gather = self._all_gather(padded, self.profile.outputs * self.profile.width)
        return max(self.unsplit([sizes[item] for item in shard]) for shard in shards) + gather

    def replica_overhead(self) -> float:
        return REPLICA_LAUNCHES * self.world_size * self.rates.launch

    def tensor_parallel(self, sizes: Sequence[ItemSize]) -> float:
        """As vLLM shards a tower, less the gain that it takes to leave it. An all-reduce moves two all-gathers."""
        replicated, split = self._compute(sizes)
        traffic = 2 * self._bytes(sum(size.units for size in sizes), self.profile.all_reduce_width)
        link = self.profile.all_reduces * self.rates.latency + traffic / self.rates.bandwidth
        launches = 0 if self.has_tensor_parallel_graphs else EAGER_LAUNCHES
        total = self._with_launches(replicated + split / self.world_size, launches, link)
        return max(REQUIRED_GAIN * total, total - link / 2)

    def sequence_parallel(self, sizes: Sequence[ItemSize]) -> float:
        profile, units = self.profile, sum(size.units for size in sizes)
        if min(size.units for size in sizes) * profile.tokens_per_unit < 2 * self.world_size:
            return math.inf
        cuts_a_frame = not bounds_along_segments(self._segments(sizes), self.world_size)
        exchanges = profile.exchanges + cuts_a_frame * profile.exchanges_within_frames
        link = exchanges * self._all_gather(units, profile.key_width)
        link += profile.outputs * self._all_gather(units, profile.width)
        replicated, split = self._compute(sizes)
        launches = SEQUENCE_PARALLEL_LAUNCHES * (len(sizes) > self.max_graphed_sequence_parallel)
        return self._with_launches(replicated + split / self.world_size, launches, link)

    @functools.lru_cache(1024)  # noqa: B019  (a CostModel is a few numbers)
    def best_mix(self, sizes: tuple[ItemSize, ...]) -> tuple[float, tuple[int, ...]]:
        """Run all items, or the few largest, sequence-parallel, and the rest data-parallel. Also returns the former."""
        largest_first = sorted(range(len(sizes)), key=lambda item: (sizes[item].units, item), reverse=True)
        ordered = [sizes[item] for item in largest_first]
        counts = [*range(1, min(len(sizes), self.world_size)), len(sizes)]
        seconds, count = min((self.sequence_parallel(ordered[:n]) + self.data_parallel(ordered[n:]), n) for n in counts)
        return seconds, tuple(sorted(largest_first[:count]))

    def _compute(self, sizes: Sequence[ItemSize]) -> tuple[float, float]:
        """Return one rank's seconds for the work that tensor and sequence parallelism repeat, and for the rest."""
        profile, rate = self.profile, MATMUL_EFFICIENCY * self.rates.flops
        tokens = sum(size.units for size in sizes) * profile.tokens_per_unit
        pairs = sum((length * profile.tokens_per_unit) ** 2 for length in self._segments(sizes))
        replicated = tokens * (OUTSIDE_BLOCKS * profile.flops_per_token + profile.replicated_flops_per_token)
        return replicated / rate, (tokens * profile.flops_per_token + pairs * profile.flops_per_pair) / rate

    def _segments(self, sizes: Sequence[ItemSize]) -> list[int]:
        """Return the units in each frame or item that attends only to itself."""
        if self.profile.by_frame:
            return [size.units // size.frames for size in sizes for _ in range(size.frames)]
        return [size.units for size in sizes]

    def _bytes(self, units: float, width: int) -> float:
        return units * self.profile.tokens_per_unit * width * self.dtype.itemsize

    def _all_gather(self, units: float, width: int) -> float:
        return self.rates.latency + self._bytes(units, width) / self.rates.bandwidth

    def _with_launches(self, compute: float, launches_per_block: int, link: float = 0) -> float:
        """Overlap the CPU's launches with the device's work, in which a small kernel takes a minimum time."""
        launch = self.profile.blocks * self.rates.launch
        return max(math.hypot(compute, MIN_BLOCK_LAUNCHES * launch) + link, launches_per_block * launch)


class CostModels:
    """A tower's cost model for each kind of batch. Without a profile, time is proportional to the items' sizes."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.profiled: dict[Hashable, CostModel] = {}
        self.rates: dict[tuple[torch.device, torch.dtype], Rates] = {}
        self._default = CostModel(TowerProfile(1, 0, 1), Rates(1, 0, 0, math.inf), group.world_size, torch.float32)

    def __getitem__(self, key: Hashable) -> CostModel:
        return self.profiled.get(key, self._default)

    def add(
        self, key: Hashable, profile: TowerProfile, device: torch.device, dtype: torch.dtype, graphed: tuple[int, int]
    ) -> None:
        """Add a cost model, on every rank. The first one for a device and dtype measures the group's rates."""
        if (device, dtype) not in self.rates:
            self.rates[device, dtype] = rates.measure(self.group, device, dtype)
        self.profiled[key] = CostModel(profile, self.rates[device, dtype], self.group.world_size, dtype, *graphed)


def bounds_along_segments(segments: Sequence[int], world_size: int) -> tuple[int, ...]:
    """Return where to cut a sequence of segments of these lengths between them, or () if the parts would be uneven."""
    edges = [0, *accumulate(segments)]
    mean, bounds = edges[-1] / world_size, [0]
    for rank in range(1, world_size + 1):
        after = bisect.bisect_left(edges, rank * mean)
        bounds.append(min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - rank * mean)))
    is_even = all(0 < end - start <= MAX_SEGMENT_IMBALANCE * mean for start, end in zip(bounds, bounds[1:]))
    return tuple(bounds) if is_even else ()
