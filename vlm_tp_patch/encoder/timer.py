"""Times the towers' calls without waiting for the GPU: a time is published by the first call after its end."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..telemetry import events
from ..telemetry.records import EncoderTime

_queued: deque[tuple[Any, Any]] = deque(maxlen=1024)  # the CUDA events before and after each call


@contextmanager
def timing(device: torch.device) -> Iterator[None]:
    """Time the `with` block on `device`, which has to be the current device."""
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
