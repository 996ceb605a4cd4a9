"""Reads values whose place or name differs among releases."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def lookup(root: Any, *paths: str) -> Any:
    """Return the value at the first dotted path that has one, or None."""
    for path in paths:
        value = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)
        if value is not None:
            return value
    return None


def arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
