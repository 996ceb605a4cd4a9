"""Reads values whose place or name differs among releases."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...patching.edits import Edits


def lookup(root: Any, *paths: str) -> Any:
    """Return the value at the first dotted path that has one, or None."""
    for path in paths:
        value = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)
        if value is not None:
            return value
    return None


@contextmanager
def attributes_read(instance: Any) -> Iterator[set[str]]:
    """Yield the names that are read from `instance` inside the block. It edits the class, so it is for start-up."""
    names: set[str] = set()
    stock: Any = type(instance).__getattribute__

    def read(owner: Any, name: str) -> Any:
        if owner is instance and not name.startswith("__"):
            names.add(name)
        return stock(owner, name)

    with Edits() as edits:
        edits.set(type(instance), "__getattribute__", read)
        yield names


def arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
