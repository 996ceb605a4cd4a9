"""A collective is never captured in a CUDA graph: one graph ends before it, and the next begins after it.

So any communicator works, and a rank that replays sends exactly what a rank that runs eagerly does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch

Collective = Callable[[torch.Tensor], torch.Tensor]
Step = Callable[..., None]  # a collective that writes its result into one of the tensors that it is given
Gap = Callable[..., None]  # takes a Step and its tensors
_gap: ContextVar[Gap | None] = ContextVar("gap", default=None)


def graph_break(step: Step, *tensors: torch.Tensor) -> None:
    """Run `step` on these contiguous tensors; while a tower is being captured, leave a gap for it."""
    gap = _gap.get()
    return step(*tensors) if gap is None else gap(step, *tensors)


def graph_break_in_place(collective: Collective, x: torch.Tensor) -> torch.Tensor:
    """The same for a collective that returns its result, shaped like `x`."""
    if _gap.get() is None:
        return collective(x)
    graph_break(partial(_in_place, collective), x)
    return x


def _in_place(collective: Collective, x: torch.Tensor) -> None:
    result = collective(x)
    if result is not x:
        x.copy_(result)


@contextmanager
def on_graph_break(gap: Gap) -> Iterator[None]:
    token = _gap.set(gap)
    try:
        yield
    finally:
        _gap.reset(token)
