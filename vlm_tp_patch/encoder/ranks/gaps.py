"""A collective is never captured in a CUDA graph: one graph ends before it, and the next begins after it.

So any communicator works, and a rank that replays sends exactly what a rank that runs eagerly does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

Collective = Callable[[torch.Tensor], torch.Tensor]
Gap = Callable[[Collective, torch.Tensor], None]
_gap: ContextVar[Gap | None] = ContextVar("gap", default=None)


def outside_graph(collective: Collective, x: torch.Tensor) -> torch.Tensor:
    """Run `collective(x)`, whose result is shaped like `x`; while a tower is being captured, leave a gap for it."""
    gap = _gap.get()
    if gap is None:
        return collective(x)
    gap(collective, x)
    return x


@contextmanager
def leaving_gaps(gap: Gap) -> Iterator[None]:
    token = _gap.set(gap)
    try:
        yield
    finally:
        _gap.reset(token)
