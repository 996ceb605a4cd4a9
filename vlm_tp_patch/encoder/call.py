"""One call of a tower's method, with its arguments by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    method: str
    function: Callable[..., Any]  # what computes the output on this rank
    declared: Sequence[str]  # the arguments that the method names; it may swallow others unread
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


Handler = Callable[[Call, Callable[[], Any]], Any]  # also gets a function that makes the same call of stock's method


class EntryPoint:
    """Overrides a tower's method, and passes its calls to `handler`. It is no closure, so that deepcopy follows it.

    `replacement` computes the output in place of `stock`, where the tower is itself a layer that we override.
    """

    def __init__(self, handler: Handler, method: str, stock: Any, replacement: Any = None) -> None:
        self.handler, self.method = handler, method
        self.__wrapped__, self.function = stock, replacement or stock
        parameters = inspect.signature(stock).parameters.values()
        self.positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.takes_keywords = all(p.kind != p.POSITIONAL_ONLY for p in list(parameters)[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.positional, args)), **kwargs}  # Signature.bind takes four times as long
        first = self.positional[0] if self.positional else None
        if first in given and len(given) == len(args) + len(kwargs) and self.takes_keywords:
            call = Call(self.method, self.function, self.positional, {first: None, **given})
        else:  # its first argument is no batch of pixels, so no strategy will split it
            call = Call(self.method, self._call_unpacked, (), {"arguments": args, **kwargs})
        return self.handler(call, lambda: self.__wrapped__(*args, **kwargs))

    def _call_unpacked(self, args: Any, /, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
