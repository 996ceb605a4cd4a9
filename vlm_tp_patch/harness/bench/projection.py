"""Simulates the busiest rank of a group on one GPU. Collectives are not run, but take their published times."""

from __future__ import annotations

import bisect
import functools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...distributed.group import Group
from ...distributed.ragged import TensorSpec
from ...encoder.inspect.items import assign_items
from ...encoder.strategies.data_parallel.tower import ShardOutput
from ...encoder.tower import Tower

Table = Mapping[int, tuple[float, ...]]  # ranks -> microseconds for a result of each size in MIB
MIB = (0, 1, 4, 16, 32, 128)


class Link(NamedTuple):
    all_gather: Table
    all_reduce: Table


# NCCL's times, from ai-dynamo/aiconfigurator (commit 095f58a51, Apache-2.0).
NVLINK = Link(  # H100s
    all_gather={
        2: (5.3, 11.3, 27.0, 56.0, 92.9, 292.5),
        4: (7.1, 13.6, 37.0, 66.2, 109.4, 350.3),
        8: (10.1, 17.1, 33.4, 68.9, 125.5, 392.8),
    },
    all_reduce={
        2: (6.2, 14.7, 33.1, 82.2, 143.6, 466.2),
        4: (9.5, 18.1, 42.2, 99.0, 175.7, 613.2),
        8: (15.6, 25.4, 50.5, 121.9, 199.8, 578.7),
    },
)
PCIE = Link(  # L40Ss
    all_gather={
        2: (5.3, 48.5, 121.8, 439, 868, 3476),
        4: (8.6, 154.6, 673.8, 2647, 5274, 21419),
        8: (13.9, 509.9, 2912, 12308, 24643, 99317),
    },
    all_reduce={
        2: (7.7, 74.8, 221.5, 850.4, 1689, 6720),
        4: (11.9, 268.3, 1235, 4922, 9837, 39325),
        8: (22.6, 863.2, 5149, 19376, 38854, 162481),
    },
)
MESSAGE = {2: 100, 4: 300, 8: 480}  # microseconds over gloo on loopback, measured on an H100 node


class ProjectedGroup(Group):
    """The first of `size` ranks. Its collectives' times go on its clock, so it is of no use inside a CUDA graph."""

    def __init__(self, size: int, link: Link = NVLINK) -> None:
        super().__init__(0, size)
        self.link, self.link_seconds = link, 0.0
        self._published_size = min((n for n in MESSAGE if n >= size), default=max(MESSAGE))
        self.shards: list[list[int]] = []  # each rank's items in the latest data-parallel call
        self.costs: Sequence[int] = ()  # of those items, if the encoder returns a tensor for each

    def follow(self, tower: Tower) -> None:
        """Watch the tower's data-parallel calls: to answer for the peers, this has to know which items each has."""
        run_items = tower.data_parallel.run_items

        def noting(batch: Any, call: Any, chosen: Sequence[int], shards: Any, layout: Any) -> Any:
            self.shards = assign_items([1] * len(chosen), self.world_size)
            return run_items(batch, call, chosen, shards, layout)

        tower.data_parallel.run_items = noting  # type: ignore[method-assign]

    def clock(self) -> float:
        return time.perf_counter() + self.link_seconds

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self.spend(self.link.all_reduce, x.nbytes)
        return x

    def all_gather_into(self, rows: torch.Tensor, local: torch.Tensor) -> None:
        """Fill `rows` with copies of `local`. That counts on top, but kernels would run faster on zeros."""
        self.spend(self.link.all_gather, rows.nbytes)
        words = torch.int64 if local.nbytes % 8 == 0 else torch.uint8
        rows.view(words).view(self.world_size, -1).copy_(local.view(words))

    def all_gather_object(self, message: Any) -> list[Any]:
        """Answer for the peers after a delay that holds up the CPU, but not the kernels that are queued."""
        _spin_on_host(MESSAGE[self._published_size] / 1e6 * (self.world_size > 1))
        payload = pickle.dumps(message)
        return [self._as_from(rank, pickle.loads(payload)) for rank in range(self.world_size)]

    def _as_from(self, rank: int, message: Any) -> Any:
        """Return `message` as `rank` would send it, if each output's first axis grows with the input."""
        encoded = getattr(message, "message", None)
        if rank and isinstance(encoded, ShardOutput):
            theirs, ours = len(self.shards[rank]), len(self.shards[0])
            encoded = encoded._replace(specs=[_scaled(spec, theirs, ours) for spec in encoded.specs if theirs])
        elif rank and isinstance(encoded, list) and encoded and isinstance(encoded[0], TensorSpec):
            ours = self.costs[self.shards[0][0]]
            encoded = [_scaled(encoded[0], self.costs[item], ours) for item in self.shards[rank]]
        else:
            return message
        return message._replace(message=encoded)

    def spend(self, table: Table, size: int) -> None:
        """Take a collective's time, interpolated for `size` bytes."""
        times, mib = table[self._published_size], size / 2**20
        i = min(bisect.bisect(MIB, mib), len(MIB) - 1)
        self._wait((times[i - 1] + (times[i] - times[i - 1]) * (mib - MIB[i - 1]) / (MIB[i] - MIB[i - 1])) / 1e6)

    def _wait(self, seconds: float) -> None:
        self.link_seconds += seconds


class SpinningGroup(ProjectedGroup):
    """Its collectives are kernels that spin: a CUDA graph replays them, and slow launches hide them, as with NCCL's.

    Create it outside any capture. Without a GPU, the host spins.
    """

    def __init__(self, size: int, link: Link = NVLINK) -> None:
        super().__init__(size, link)
        self._spin = _spin_on_device() if torch.cuda.is_available() else _spin_on_host

    def _wait(self, seconds: float) -> None:
        if self.world_size > 1:
            self._spin(seconds)


def _scaled(spec: TensorSpec, theirs: int, ours: int) -> TensorSpec:
    return spec._replace(shape=(round(spec.shape[0] * theirs / ours), *spec.shape[1:]))


def _spin_on_host(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@functools.cache
def _spin_on_device() -> Callable[[float], None]:
    """Calibrate torch's spin kernel, and return a function that queues it for so many seconds."""
    long = 20_000_000  # cycles: about 10 ms

    def seconds_each(cycles: int, count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(long)  # meanwhile the host queues the rest
        start.record()
        for _ in range(count):
            torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / count

    rate = long / min(seconds_each(long, 1) for _ in range(5))
    empty = min(seconds_each(1, 100) for _ in range(3))
    return lambda seconds: torch.cuda._sleep(max(1, int((seconds - empty) * rate)))
