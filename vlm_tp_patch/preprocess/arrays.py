"""Allocates, copies and computes numpy arrays in parts.

Tensors are cut up as numpy arrays too. Each call into torch gives up the GIL, even a slice, and in a busy server
it takes long to get it back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .threads import Threads

PART_BYTES = 1 << 20  # less is still in the caller's cache, from where another core takes longer to fetch it
ALIGNMENT = 64  # as torch's own
LONG_RUN = 256  # bytes in a row, from which numpy copies at the speed of memory
MOST_CHANNELS = 4


def empty(shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, zeroed: bool = False) -> np.ndarray:
    """numpy asks for huge pages and torch does not. First touching small pages costs more than most steps do."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    in_bytes = strides and [stride * np.dtype(dtype).itemsize for stride in strides]
    return np.ndarray(shape, dtype, memory, start, in_bytes)


def in_parts(threads: Threads, parts: int, work: Callable[..., Any], out: np.ndarray, *sources: np.ndarray) -> None:
    """Call `work(out, *sources)` on like parts of arrays of one shape, cut along the outermost axis that is long."""
    outermost_first = sorted(range(out.ndim), key=lambda axis: -out.strides[axis])
    longest = max(outermost_first, key=lambda axis: out.shape[axis])
    axis = next((axis for axis in outermost_first if out.shape[axis] >= 4 * parts), longest)
    before = (slice(None),) * axis
    threads.divide(out.shape[axis], parts, lambda part: work(*(array[(*before, part)] for array in (out, *sources))))


def parts_for(threads: Threads, size: int, part_size: int = 0) -> int:
    return max(1, min(threads.count, size // (part_size or PART_BYTES)))


def spread(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One value for each channel, shaped as `like`. With the channels last, a loop over only those would be slow."""
    whole = np.broadcast_to(values, like.shape)
    innermost = sorted((axis for axis in range(like.ndim) if like.shape[axis] > 1), key=like.strides.__getitem__)[:2]
    kept = innermost if like.shape[innermost[0]] <= MOST_CHANNELS else []
    row = tuple(slice(None if axis in kept or whole.strides[axis] else 1) for axis in range(like.ndim))
    filled = np.empty_like(like[row])
    filled[...] = whole[row]
    whole = np.broadcast_to(filled, like.shape)
    whole.flags.writeable = True  # or torch warns
    return whole


def copy(out: np.ndarray, source: np.ndarray) -> None:
    """On one thread. numpy is slow where its innermost loop is short, so that loop is made longer."""
    run = out.shape[-1] * out.itemsize
    channels = [axis for axis in range(out.ndim) if out.strides[axis] == out.itemsize and out.shape[axis] > 1]
    if out.strides[-1] == source.strides[-1] == out.itemsize and 0 < run < LONG_RUN:
        out.view(f"V{run}")[...] = source.view(f"V{run}")  # a row of a patch becomes one element
    elif channels and out.shape[channels[0]] <= MOST_CHANNELS and source.strides[channels[0]] != out.itemsize:
        for out_plane, plane in zip(np.moveaxis(out, channels[0], 0), np.moveaxis(source, channels[0], 0)):
            out_plane[...] = plane
    else:
        out[...] = source
