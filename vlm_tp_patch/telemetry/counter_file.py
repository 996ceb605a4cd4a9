"""Carries the first worker's counts to its engine through a file, so that the engine never waits for a worker.

A call through vLLM's executor would hold up the engine's loop for as long as any worker is stuck. And with a time
limit, most releases would take the late reply for the next step's.
"""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from .counters import Count, tally

VARIABLE = "VLM_TP_COUNTS_FILE"  # set by an engine for as long as it starts its workers


def for_workers() -> dict[str, str]:
    return {VARIABLE: os.environ[VARIABLE]} if VARIABLE in os.environ else {}


class Reader:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._taken: dict[tuple[str, tuple[str, ...]], float] = {}

    def take(self) -> list[Count]:
        """Return the counts since the last call, or nothing while the worker writes."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return []
        try:
            line = os.pread(self._file.fileno(), 1 << 16, 0).partition(b"\n")[0]
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        totals = {(name, tuple(labels)): total for name, labels, total in json.loads(line or "[]")}
        before, self._taken = self._taken, totals
        return [(*key, total - before.get(key, 0)) for key, total in self._taken.items()]


@contextmanager
def offered() -> Iterator[Reader]:
    """Create a file for the workers that start in the block. It is then unlinked, so nothing is left behind."""
    with tempfile.NamedTemporaryFile(prefix="vlm_tp_patch-") as named:
        os.environ[VARIABLE] = named.name
        try:
            yield Reader(open(named.name))
        finally:
            os.environ.pop(VARIABLE, None)  # another thread may have started an engine too


class Writer:
    """An event reader that writes this process's totals after each record."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "r+b", buffering=0)
        self._totals: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)

    def __call__(self, *_: object) -> None:
        for name, labels, amount in tally.take():
            self._totals[name, labels] += amount
        line = json.dumps([(*key, total) for key, total in self._totals.items()]) + "\n"
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            os.pwrite(self._file.fileno(), line.encode(), 0)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
