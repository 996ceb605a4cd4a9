"""The threads that share one request's work.

They are plain Python threads, since Pillow, numpy and torch release the GIL. OpenMP's would spin between calls, on
cores that the engine needs, would hang a forked child, and can't be set without changing torch's count for all.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

EVIDENCE = 0.05  # seconds of divided work
LEAST_OVERLAP = 1.25  # cutting up and joining adds up to a fifth to the work
REST = 2.0  # seconds


class Crowding:
    """Notices when threads don't run side by side, because the other cores or the GIL are taken."""

    def __init__(self) -> None:
        self._worked = self._elapsed = self._until = 0.0

    def add(self, worked: float, elapsed: float) -> None:
        self._worked, self._elapsed = self._worked + worked, self._elapsed + elapsed
        if self._elapsed >= EVIDENCE:
            if self._worked < LEAST_OVERLAP * self._elapsed:
                self._until = time.monotonic() + REST
            self._worked = self._elapsed = 0.0

    def __bool__(self) -> bool:
        return time.monotonic() < self._until


class Threads:
    """`count` includes the calling thread. The others start when there is work for them."""

    def __init__(self, count: int) -> None:
        self.count, self.crowding = count, Crowding()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: threads don't survive a fork

    def divide(self, length: int, parts: int, work: Callable[[slice], None]) -> None:
        """Call `work` for up to `parts` slices that cover `range(length)`. The caller does all that no helper takes."""
        parts = max(1, min(parts, length))
        waiting = deque(slice(length * i // parts, length * (i + 1) // parts) for i in range(parts))

        def work_off() -> float:
            before = time.thread_time()
            while True:
                try:
                    part = waiting.popleft()
                except IndexError:
                    return time.thread_time() - before
                work(part)

        helpers: list[Future[float]] = []
        start = time.perf_counter()
        with contextlib.suppress(RuntimeError):  # Python is shutting down, or the process may have no more threads
            for _ in range(min(parts, self.count) - 1):
                helpers.append(self._pool().submit(work_off))
        try:
            worked = work_off()
        finally:
            waiting.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        worked += sum(helper.result() for helper in started)
        if parts > 1:
            self.crowding.add(worked, time.perf_counter() - start)

    def _pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(self.count - 1, "vlm_tp_patch")
        return self._pools[os.getpid()]
