"""How many threads may prepare images without taking a core from the engine."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MOST = 8  # the work is bound by memory, and each thread adds turns at the GIL


def spare(engine_processes: int, front_ends: int) -> int:
    """Each of the engine's processes keeps a core busy. Even so a second thread pays, where there are two cores."""
    cores = usable()
    return min(cores, MOST, max(2, (cores - engine_processes) // front_ends))


def usable(root: Path = Path("/")) -> int:
    """The cores that this process may run on, and that its cgroups pay for."""
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """Of the process's own cgroup and each above it. In a container the mount's root is its own."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
        for group in (Path(own), *Path(own).parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((mount / group.relative_to("/") / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
