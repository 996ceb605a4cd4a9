"""One GPU playing the busiest rank of several. Collectives are not run; their published times are added up."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...encoder.ranks.group import Ranks

# Microseconds of NCCL on H100s with NVLink, from ai-dynamo/aiconfigurator (commit 095f58a51, Apache-2.0).
MIB = (0, 1, 4, 16, 32, 128)
ALL_GATHER = {
    2: (5.3, 11.3, 27.0, 56.0, 92.9, 292.5),
    4: (7.1, 13.6, 37.0, 66.2, 109.4, 350.3),
    8: (10.1, 17.1, 33.4, 68.9, 125.5, 392.8),
}
ALL_REDUCE = {
    2: (6.2, 14.7, 33.1, 82.2, 143.6, 466.2),
    4: (9.5, 18.1, 42.2, 99.0, 175.7, 613.2),
    8: (15.6, 25.4, 50.5, 121.9, 199.8, 578.7),
}


def milliseconds(table: Mapping[int, tuple[float, ...]], ranks: int, size: int) -> float:
    """Interpolated by size in bytes, for the next group size that was published."""
    times, mib = table[min((n for n in table if n >= ranks), default=8)], size / 2**20
    i = min(bisect.bisect(MIB, mib), len(MIB) - 1)
    return (times[i - 1] + (times[i] - times[i - 1]) * (mib - MIB[i - 1]) / (MIB[i] - MIB[i - 1])) / 1000


class ProjectedRanks(Ranks):
    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self.milliseconds = 0.0

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self.milliseconds += milliseconds(ALL_REDUCE, self.size, x.nbytes)
        return x

    def prepare_gather(self, flat: torch.Tensor) -> Callable[[], torch.Tensor]:
        self.milliseconds += milliseconds(ALL_GATHER, self.size, flat.nbytes * self.size)
        return lambda: flat.new_empty(self.size, len(flat))

    def exchange(self, message: Any) -> list[Any]:
        return [message] * self.size
