"""The threads that share one request's work.

They are plain Python threads, since Pillow, numpy and torch release the GIL. OpenMP's would spin between calls, on
cores that the engine needs, would hang a forked child, and can't be set without changing torch's count for all.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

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
        # Each part has its own future: a helper whose thread could not be started may still get to run on another.
        done: list[Future[float]] = [Future() for _ in range(parts)]
        slices = (slice(length * i // parts, length * (i + 1) // parts) for i in range(parts))
        waiting = deque(zip(done, (partial(work, part) for part in slices)))
        start = time.perf_counter()
        try:
            for _ in range(min(parts, self.count) - 1):
                self._pool().submit(_work_off, waiting)
        except RuntimeError:  # Python is shutting down, or the process may have no more threads
            self._pool().shutdown(wait=False, cancel_futures=True)
            self._pools.clear()
        _work_off(waiting)
        wait(done)
        worked = sum(part.result() for part in done)
        if parts > 1:
            self.crowding.add(worked, time.perf_counter() - start)

    def _pool(self) -> ThreadPoolExecutor:
        pool = self._pools.get(os.getpid()) or ThreadPoolExecutor(self.count - 1, "vlm_tp_patch")
        return self._pools.setdefault(os.getpid(), pool)


def _work_off(waiting: deque[tuple[Future[float], partial[None]]]) -> None:
    """Each future gets its part's CPU time, or its error."""
    while True:
        try:
            future, work = waiting.popleft()
        except IndexError:
            return
        before = time.thread_time()
        try:
            work()
        except BaseException as error:  # raised again in the caller
            future.set_exception(error)
        else:
            future.set_result(time.thread_time() - before)
