"""The threads that share one request's work.

They are plain Python threads, since Pillow, numpy and torch release the GIL. OpenMP's would spin between calls, on
cores that the engine needs, would hang a forked child, and can't be set without changing torch's count for all.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import torch

EVIDENCE = 0.05  # seconds of divided work
LEAST_OVERLAP = 1.25  # cutting up and joining adds up to a fifth to the work
REST = 2.0  # seconds
NAME = "vlm_tp_patch"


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

    def __init__(self, count: int, may_rest: bool = False) -> None:
        self.count, self.may_rest, self.crowding = count, may_rest, Crowding()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: threads don't survive a fork

    @property
    def are_free(self) -> bool:
        """Whether it pays to divide work that costs more in parts."""
        return self.count > 1 and not (self.may_rest and self.crowding)

    def divide(self, length: int, parts: int, work: Callable[[slice], None]) -> None:
        """Call `work` for up to `parts` slices that cover `range(length)`. The caller does all that no helper takes."""
        parts = min(parts, length)
        if parts <= 1:
            return work(slice(0, length))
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
        if self.count > 1:
            self.crowding.add(worked, time.perf_counter() - start)

    def _pool(self) -> ThreadPoolExecutor:
        pool = self._pools.get(os.getpid()) or new_pool(self.count - 1)
        return self._pools.setdefault(os.getpid(), pool)


ALONE = Threads(1)
_starting = threading.Lock()


def new_pool(count: int, torch_threads: int = 1) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, NAME, _set_torch_threads, (torch_threads,))


def is_in_a_pool() -> bool:
    return threading.current_thread().name.startswith(NAME)


def _set_torch_threads(count: int) -> None:
    """Set torch's count for this thread. That also sets the default for new threads, which another one puts back."""
    with _starting:
        if (default := torch.get_num_threads()) != count:
            torch.set_num_threads(count)
            restore = threading.Thread(target=torch.set_num_threads, args=(default,))
            with suppress(RuntimeError):  # the process may have no more threads
                restore.start()
                restore.join()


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
