"""Carries records from the towers to whoever reads them: the log, `status` and the harness."""

from __future__ import annotations

from collections.abc import Callable

from .log import log
from .records import CallRecord, Fallback, Record, summary_of

# By name, so that importing a reader again does not add it twice. They run inside each call: none may be slow.
readers: dict[str, Callable[[Record], None]] = {}


def publish(record: Record) -> None:
    """Hand `record` to every reader. One that raises is dropped: bookkeeping must not fail a request."""
    for name, read in list(readers.items()):
        try:
            read(record)
        except Exception as error:
            readers.pop(name, None)
            log().warning("nothing more is recorded for the %s, which raised %s", name, summary_of(error))


class TowerEvents:
    """Publishes one tower's calls, and each of its fallbacks once."""

    def __init__(self, owner: str, tower: str) -> None:
        self.owner, self.tower = owner, tower
        self._fallbacks: set[Fallback] = set()

    def ran(self, method: str, split: str, items: int, local_items: int, reason: str = "") -> None:
        publish(CallRecord(self.tower, method, split, items, local_items, reason))

    def fell_back(self, consequence: str, reason: str) -> None:
        record = Fallback(self.owner, self.tower, consequence, reason)
        if record not in self._fallbacks:
            self._fallbacks.add(record)
            publish(record)
