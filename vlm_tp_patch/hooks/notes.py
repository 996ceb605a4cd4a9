"""What patches say that they did to a model."""

from __future__ import annotations

from ..observe.log import log


class Notes:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}

    def add(self, name: str, text: str, warn: bool = False) -> None:
        (log().warning if warn else log().info)("%s", text)
        if text not in self._texts.setdefault(name, []):
            self._texts[name].append(text)

    def names(self) -> list[str]:
        return list(self._texts)

    def summary(self, name: str) -> str:
        return "; ".join(self._texts.get(name, ()))

    def forget(self, name: str) -> None:
        self._texts.pop(name, None)
