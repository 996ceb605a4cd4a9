"""Measures the device and the link that a tower really runs on, for the cost model."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..distributed.group import Group
from ..distributed.sync import all_gather_values, run_on_all_ranks
from .validate.randomness import noise

REPEATS = 3  # after one that warms up; the fastest counts
SMALL = 1024  # bytes from each rank


class Rates(NamedTuple):
    flops: float  # a second, in a large matmul
    launch: float  # seconds for a small operation
    latency: float  # seconds for a small all-gather
    bandwidth: float  # gathered bytes a second


def measure(group: Group, device: torch.device, dtype: torch.dtype) -> Rates:
    """Return the slowest rank's rates. Every rank calls it."""
    large = (2**21 if device.type == "cpu" else 2**24) // group.world_size

    def prepare() -> tuple[tuple[float, float], torch.Tensor]:
        buffer = torch.zeros((group.world_size + 1) * large, dtype=torch.uint8, device=device)
        return _measure_compute(device, dtype), buffer

    def gather(size: int) -> None:
        group.all_gather_into(buffer[size : (group.world_size + 1) * size], buffer[:size])

    ((flops, launch), buffer), _ = run_on_all_ranks(group, prepare)
    latency = _seconds(lambda: gather(SMALL), device, 8, group.clock)
    long = _seconds(lambda: gather(large), device, 2, group.clock)
    local = Rates(flops, launch, latency, group.world_size * large / max(long - latency, long / 2))
    flops_of_each, launches, latencies, bandwidths = zip(*all_gather_values(group, local))
    return Rates(min(flops_of_each), max(launches), max(latencies), min(bandwidths))


def _measure_compute(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Return this rank's `flops` and `launch`."""
    side = 256 if device.type == "cpu" else 4096
    square, row = noise((side, side), dtype, device), noise((8,), dtype, device)
    return 2 * side**3 / _seconds(lambda: square @ square, device, 4), _seconds(lambda: row + row, device, 100)


def _seconds(
    step: Callable[[], Any], device: torch.device, count: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the time for one of `count` steps in a row."""
    times = []
    for _ in range(1 + REPEATS):
        start = clock()
        for _ in range(count):
            step()
        torch.zeros(1, device=device).item()  # waits for any kind of device
        times.append((clock() - start) / count)
    return min(times[1:])
