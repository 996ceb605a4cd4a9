"""Collects what patches report about a model, for the log and `status`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..telemetry.log import log


class Notes:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._listeners: list[dict[str, list[str]]] = []

    def add(self, name: str, text: str, warn: bool = False) -> None:
        if not any(text in heard.get(name, ()) for heard in self._listeners):  # once for each model
            (log().warning if warn else log().info)("%s", text)
        for texts in (self._texts, *self._listeners):
            if text not in texts.setdefault(name, []):
                texts[name].append(text)

    @contextmanager
    def listening(self) -> Iterator[dict[str, list[str]]]:
        """Yield the notes that are added inside the block, by patch."""
        self._listeners.append({})
        try:
            yield self._listeners[-1]
        finally:
            self._listeners.pop()

    def names(self) -> list[str]:
        return list(self._texts)

    def summary(self, name: str) -> str:
        return "; ".join(self._texts.get(name, ()))

    def forget(self, name: str) -> None:
        self._texts.pop(name, None)
