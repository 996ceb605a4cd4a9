"""Adds up this process's records for the metrics. Every label is one of a fixed few, and holds no user's text."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator

from . import records, shortcuts
from .records import CallRecord, EncoderRan, EncoderTime, Fallback, GaveUp, Prepared, Record, TookShortcut

Count = tuple[str, tuple[str, ...], float]  # a metric's name, its labels' values, and what to add
# Name -> its labels, and what it counts.
METRICS = {
    "encoder_calls": (("split",), "Calls of the towers that the shim has split"),
    "encoder_items": (("split",), "Images or tiles in those calls"),
    "undivided_calls": (("reason",), "Those calls that the shim did not parallelize"),
    "encoder_runs": ((), "Calls of the model's encoder, at any TP size"),
    "encoder_seconds": ((), "Time that they took on the first rank's device"),
    "shortcut_calls": (("shortcut",), "Calls of the encoder or the processor that took a shortcut"),
    "fallbacks": (("reason",), "Fast paths and patches that were given up, each counted once in a process"),
    "preparations": (("threads",), "Requests whose images or videos went through vLLM's processor"),
    "preparation_seconds": (("threads",), "Time that they took there"),
}
_NOT_PARALLEL_LABELS = {
    records.ONE_RANK: "one_rank",
    records.ONE_ITEM: "one_item",
    records.NO_ITEM: "no_item",
    records.TOO_SLOW: "not_faster",
    records.FIRST_CALL: "first_call",
}
_SHORTCUTS_OF_SPLIT = {
    records.DATA_PARALLEL: (shortcuts.DATA_PARALLEL,),
    records.SEQUENCE_PARALLEL: (shortcuts.SEQUENCE_PARALLEL,),
    records.MIXED: (shortcuts.DATA_PARALLEL, shortcuts.SEQUENCE_PARALLEL),
    records.TENSOR_PARALLEL: (shortcuts.TENSOR_PARALLEL,),
}
_FALLBACK_LABELS = {
    records.RUNS_UNSPLIT: "runs_whole",
    records.NO_SEQUENCE_PARALLELISM: "no_single_item",
    records.RUNS_AS_STOCK: "runs_as_stock",
    records.NO_PADDING: "no_padding",
    records.NO_GRAPHS: "no_cuda_graphs",
    records.ONLY_PROJECTIONS: "only_projections",
    records.LEFT_AS_STOCK: "stock_preparation",
}


def counts_of(record: Record) -> Iterator[Count]:
    if isinstance(record, CallRecord):
        yield "encoder_calls", (record.split,), 1
        yield "encoder_items", (record.split,), record.items
        if record.split in (records.UNSPLIT, records.STOCK):
            yield "undivided_calls", (_NOT_PARALLEL_LABELS.get(record.reason, "fallback"),), 1
        yield from _shortcut_counts(_SHORTCUTS_OF_SPLIT.get(record.split, ()))
    elif isinstance(record, EncoderRan):
        yield "encoder_runs", (), 1
        yield from _shortcut_counts(record.shortcuts)
    elif isinstance(record, EncoderTime):
        yield "encoder_seconds", (), record.seconds
    elif isinstance(record, Fallback):
        labels = (label for ending, label in _FALLBACK_LABELS.items() if record.consequence.endswith(ending))
        yield "fallbacks", (next(labels, "other"),), 1
    elif isinstance(record, GaveUp):
        yield "fallbacks", (f"patch_{record.state}",), 1
    elif isinstance(record, Prepared):
        threads = ("several" if record.threads > 1 else "one",)
        yield "preparations", threads, record.requests
        yield "preparation_seconds", threads, record.seconds
        yield from _shortcut_counts([shortcuts.THREADED_PREPROCESSING] * (record.threads > 1) * record.requests)
    elif isinstance(record, TookShortcut):
        yield from _shortcut_counts([record.name])


def _shortcut_counts(names: Iterable[str]) -> Iterator[Count]:
    return (("shortcut_calls", (name,), 1) for name in names)


class Counters:
    def __init__(self) -> None:
        self.has_towers = False
        self._sums: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        self.has_towers |= isinstance(record, records.TowerPlan)
        with self._lock:
            for name, labels, amount in counts_of(record):
                self._sums[name, labels] += amount

    def take(self) -> list[Count]:
        """Return the counts since the last call, and reset them."""
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        return [(name, labels, amount) for (name, labels), amount in sums.items()]

    def forget(self) -> None:
        """Reset a forked child, which must not report its parent's counts or wait for its lock."""
        self._sums, self._lock = defaultdict(float), threading.Lock()


tally = Counters()
os.register_at_fork(after_in_child=tally.forget)
