"""State that holds for one thread and one `with` block. It is kept in ContextVars, never in process globals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` for a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
