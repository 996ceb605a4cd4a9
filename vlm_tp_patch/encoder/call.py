"""One call of one of a tower's methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    method: str
    function: Callable[..., Any]  # the method as it was before the split
    declared: Sequence[str]  # the arguments that it names; it may swallow others unread
    arguments: dict[str, Any]  # the first holds the pixels

    @property
    def pixels(self) -> Any:
        return next(iter(self.arguments.values()))

    def with_arguments(self, changed: dict[str, Any]) -> Call:
        return Call(self.method, self.function, self.declared, {**self.arguments, **changed})

    def with_pixels(self, pixels: Any) -> Call:
        return self.with_arguments({next(iter(self.arguments)): pixels})

    def run(self) -> Any:
        (_, pixels), *rest = self.arguments.items()
        return self.function(pixels, **dict(rest))
