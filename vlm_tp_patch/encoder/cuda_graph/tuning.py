"""Chooses the sizes at which a region of code replays CUDA graphs. The ranks go through it in step, and agree."""

from __future__ import annotations

import bisect
import gc
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from ...distributed.group import Group, OutOfStep
from ...distributed.sync import Unsupported, all_gather_values, cause, on_local_shard, run_at_startup, run_or_fall_back

T = TypeVar("T")
MAX_TIME_RATIO = 1.02  # of replay to eager; a tie goes to the graph, which leaves the CPU free to launch what follows
# A call is bound by the GPU if it takes this much longer than its launches, or than at the fastest size. The second
# is for code that waits for the GPU itself.
MAX_WAIT, MAX_GROWTH = 1.15, 3.0
REPEATS = 3
SIZES_FOR_A_RATE = 3  # the largest captured ones, since the timing of any one may be disturbed
MIN_BUDGET = 2**28  # CUDA's libraries keep up to about this much of an attempt, even if its graphs are dropped
BYTES_PER_LAYER = 2**17  # what the driver keeps for a graph of one layer, outside torch's count


class Region(Protocol):
    """Code that can be captured at several sizes. A call is padded to the next one."""

    @property
    def sizes(self) -> Sequence[int]:
        """Ascending."""

    @property
    def num_layers(self) -> int:
        """The transformer layers in one size's graphs."""

    def timed_call(self, size: int, replays: bool) -> Callable[[], Any]:
        """Return the call that `size` suits least: the smallest that is padded to it."""

    def capture(self, sizes: Sequence[int]) -> None: ...

    def fault_at(self, size: int) -> str:
        """Compare a replay with eager code, and return what is wrong, if anything. It sends the same either way."""

    def clear(self) -> None: ...


class Tuned(NamedTuple):
    sizes: frozenset[int] = frozenset()  # that are replayed
    nbytes: int = 0
    reason: str = ""  # why there are none, unless eager code is simply as fast


class _Timing(NamedTuple):
    seconds: float
    launching: float  # until the call returned


def tune(region: Region, group: Group, budget: float, only_launch_bound: bool = True) -> Tuned:
    """Capture `region` within `budget` bytes, and return the sizes that beat eager code. Every rank calls it.

    The region may run collectives, so only an error on all ranks alike can be recovered from.
    """
    if budget < MIN_BUDGET:
        return Tuned(reason=f"the KV cache can spare {budget / 1e6:.0f} MB")
    errors: list[Exception] = []
    with on_local_shard(False):  # a tower inside a data-parallel call tunes in a group of one, and recovers by itself
        tuned = run_or_fall_back(group, partial(_tune, region, group, budget, only_launch_bound), Tuned, errors.append)
    if tuned.sizes:
        return tuned
    region.clear()
    _reserved_bytes()
    return Tuned(reason=reason_for(errors[0]) if errors else "")


def on_each_rank(group: Group, step: Callable[[], T]) -> T:
    """Return `step()`, which runs no collective. If it fails on any rank, raise the same Unsupported on all."""

    def refusing() -> T:
        try:
            return step()
        except OutOfStep:
            raise
        except Exception as error:
            raise Unsupported(reason_for(error)) from None

    return run_at_startup(group, refusing, what="capturing CUDA graphs")[0]


def reason_for(error: Exception) -> str:
    return (str(error) if isinstance(error, Unsupported) else f"the attempt raised {cause(error)}").partition("\n")[0]


def padded_size(sizes: Sequence[int], count: int) -> int:
    """Return the smallest of the ascending `sizes` that holds `count`, or 0 if none does."""
    return sizes[bisect.bisect_left(sizes, count)] if sizes and 0 < count <= sizes[-1] else 0


def smallest_count(sizes: Collection[int], size: int, below_all: int = 0) -> int:
    """Return the smallest count that is padded to `size`. Those up to `below_all` are not padded to any."""
    return max((smaller for smaller in sizes if smaller < size), default=below_all) + 1


def _tune(region: Region, group: Group, budget: float, only_launch_bound: bool) -> Tuned:
    eager = _time_eager(region, group, only_launch_bound)
    if not eager:
        return Tuned()
    sizes, nbytes = _capture_within(region, group, list(eager), budget)
    if len(sizes) == len(eager) and (missed := _missed_sizes(region, group, eager)):
        region.clear()
        eager.update({size: _time(region, group, size, replays=False).seconds for size in missed})
        sizes, nbytes = _capture_within(region, group, list(eager), budget)
    for size in reversed(sizes):  # a smaller one then finds the larger one's values in its padding
        if fault := next(filter(None, all_gather_values(group, region.fault_at(size))), ""):
            raise Unsupported(fault)

    def wins(size: int) -> bool:
        """A loss may be down to another process, so it takes two."""
        return any(_time(region, group, size, True).seconds <= MAX_TIME_RATIO * eager[size] for _ in range(2))

    return Tuned(frozenset(filter(wins, sizes)), nbytes)


def _time_eager(region: Region, group: Group, only_launch_bound: bool) -> dict[int, float]:
    """Return the seconds for each size, up to the last that is bound by launches. One that is not may be noise."""
    seconds: dict[int, float] = {}
    last = 0
    for index, size in enumerate(region.sizes):
        seconds[size], launching = _time(region, group, size, replays=False)
        limit = min(MAX_WAIT * launching, MAX_GROWTH * min(seconds.values()))
        if seconds[size] <= limit or not only_launch_bound:
            last = index
        elif index > last + 1:
            break
    return {size: seconds[size] for size in region.sizes[: last + 1]}


def _missed_sizes(region: Region, group: Group, eager: dict[int, float]) -> list[int]:
    """Return the larger sizes that only seemed bound by the GPU, as they do while another process is using it.

    A replay takes the GPU's time alone. In proportion to it, these sizes would still be done before their launches.
    """
    larger = region.sizes[len(eager) :]
    if not larger:
        return []
    largest = list(eager)[-SIZES_FOR_A_RATE:]
    per_second = max(size / _time(region, group, size, replays=True).seconds for size in largest)
    launching = min(eager[size] for size in largest)
    return [size for size in larger if size < per_second * launching]


def _capture_within(region: Region, group: Group, sizes: list[int], budget: float) -> tuple[list[int], int]:
    """Capture as many sizes as fit, and return them with their bytes. The smallest gain most and take least."""
    while True:
        before = _reserved_bytes()
        region.capture(sizes)
        local = max(0, _reserved_bytes() - before) + BYTES_PER_LAYER * region.num_layers * len(sizes)
        nbytes = max(all_gather_values(group, local))
        if nbytes <= budget:
            return sizes, nbytes
        region.clear()
        if len(sizes) == 1:
            raise Unsupported(f"they would take {nbytes / 1e6:.0f} MB, and the KV cache can spare {budget / 1e6:.0f}")
        sizes = sizes[: min(len(sizes) - 1, max(1, int(len(sizes) * budget / nbytes)))]


def _time(region: Region, group: Group, size: int, replays: bool) -> _Timing:
    """Return the best of a few calls, on the slowest rank."""
    call, timings = on_each_rank(group, partial(region.timed_call, size, replays)), []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        launched = time.perf_counter()
        torch.cuda.synchronize()
        timings.append(_Timing(time.perf_counter() - start, launched - start))
    return _Timing(*map(max, zip(*all_gather_values(group, min(timings)))))


def _reserved_bytes() -> int:
    """Give the allocator's free memory back to the device, and return what it still holds."""
    gc.collect(1)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
