"""Times an encoder's calls without waiting for the GPU: a time is published by the first call after its end."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..context import scoped
from ..telemetry import events, shortcuts
from ..telemetry.records import EncoderRan, EncoderTime

_queued: deque[tuple[Any, Any]] = deque(maxlen=1024)  # the CUDA events before and after each call


@contextmanager
def timing(device: torch.device) -> Iterator[None]:
    """Time the `with` block on the current `device` and publish its shortcuts, unless an enclosing block does."""
    if shortcuts.taken.get() is not None:
        yield
        return
    taken: set[str] = set()
    with scoped(shortcuts.taken, taken), _on_device(device):
        yield
    events.publish(EncoderRan(frozenset(taken)))


@contextmanager
def _on_device(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        start = time.perf_counter()
        yield
        events.publish(EncoderTime(time.perf_counter() - start))
    elif torch.cuda.is_current_stream_capturing():
        yield
    else:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        yield
        after.record()
        _queued.append((before, after))
        settle()


def settle() -> None:
    """Publish the times of the calls that are done."""
    while _queued:
        before, after = _queued.popleft()
        if not (after.query() and before.query()):
            return _queued.appendleft((before, after))
        events.publish(EncoderTime(before.elapsed_time(after) / 1000))
