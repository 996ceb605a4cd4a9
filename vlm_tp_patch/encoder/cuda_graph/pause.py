"""Keeps a call away from the CUDA graphs of its encoder."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar

from ...context import scoped

_is_paused: ContextVar[bool] = ContextVar("paused", default=False)


def paused() -> AbstractContextManager[None]:
    """Run the encoder eagerly, for a call in which it is not as it was captured. All ranks in the call do so alike."""
    return scoped(_is_paused, True)


def is_paused() -> bool:
    return _is_paused.get()
