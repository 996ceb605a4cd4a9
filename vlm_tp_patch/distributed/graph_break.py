"""Keeps collectives out of a tower's CUDA graphs: one graph ends before each, and the next begins after it.

So any communicator works, and a rank that replays sends exactly what a rank that runs eagerly does.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial

import torch

from ..context import scoped

Collective = Callable[..., None]  # writes its result into one of the tensors that it is given
_handler: ContextVar[Callable[..., None] | None] = ContextVar("graph break handler", default=None)


def graph_break(collective: Collective, *tensors: torch.Tensor) -> None:
    """Run `collective` on these contiguous tensors, or while a tower is being captured, break the graph for it."""
    handler = _handler.get()
    return collective(*tensors) if handler is None else handler(collective, *tensors)


def graph_break_in_place(collective: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Run a collective that returns a result shaped like `x`. At a graph break, that result overwrites `x`."""
    if _handler.get() is None:
        return collective(x)
    graph_break(partial(_in_place, collective), x)
    return x


def _in_place(collective: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> None:
    result = collective(x)
    if result is not x:
        x.copy_(result)


def on_graph_break(handler: Callable[..., None]) -> AbstractContextManager[None]:
    """Call `handler(collective, *tensors)` in place of each collective."""
    return scoped(_handler, handler)
