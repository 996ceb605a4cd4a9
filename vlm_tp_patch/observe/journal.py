"""Carries records from the towers to whoever reads them: the log, `status` and the harness."""

from __future__ import annotations

from collections.abc import Callable

from .records import CallRecord, Fallback, Record

# By name, so that importing a reader again does not add it twice. They run inside each call: none may be slow.
readers: dict[str, Callable[[Record], None]] = {}


def publish(record: Record) -> None:
    for read in readers.values():
        read(record)


class TowerJournal:
    """One tower's records."""

    def __init__(self, owner: str, tower: str) -> None:
        self.owner, self.tower = owner, tower
        self._fallbacks: set[Fallback] = set()

    def ran(self, method: str, split: str, items: int, own_items: int, reason: str = "") -> None:
        publish(CallRecord(self.tower, method, split, items, own_items, reason))

    def fell_back(self, consequence: str, reason: str) -> None:
        record = Fallback(self.owner, self.tower, consequence, reason)
        if record not in self._fallbacks:
            self._fallbacks.add(record)
            publish(record)
