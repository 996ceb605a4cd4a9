"""The numpy steps of Hugging Face's Pillow processors. Their own code runs, a few rows at a time.

Each function takes the step, then its arguments by name, and gives its result or None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import arrays
from .threads import Threads

Step = Callable[..., np.ndarray]
PART = 1 << 16  # values whose float64 temporaries stay in a core's cache
CHANNEL_AXES = {"channels_first": 0, "channels_last": 2}


def rescale(threads: Threads, stock: Step, image: Any, data_format: Any = None, **options: Any) -> np.ndarray | None:
    if not _is_large(image) or data_format is not None or not isinstance(options["scale"], (int, float)):
        return None
    if options.get("dtype", np.float32) not in (np.float16, np.float32, np.float64):
        return None
    outermost_first = np.argsort([-stride for stride in image.strides])
    in_order = image.transpose(outermost_first)
    if not in_order.flags.c_contiguous:
        return None
    result = _by_rows(threads, lambda rows: stock(rows, **options), in_order.reshape(-1, 1, 1))
    return result.reshape(in_order.shape).transpose(np.argsort(outermost_first))


def normalize(
    threads: Threads,
    stock: Step,
    image: Any,
    mean: Any,
    std: Any,
    data_format: Any = None,
    input_data_format: Any = None,
) -> np.ndarray | None:
    """numpy is slow on three values at a time, so a whole row is given as one pixel with many channels."""
    axis = CHANNEL_AXES.get(str(getattr(input_data_format, "value", input_data_format)))
    if not _is_large(image) or data_format is not None or axis is None:
        return None
    pixels = np.moveaxis(image, axis, 2)
    height, width, channels = pixels.shape
    if not (pixels.flags.c_contiguous and _are_numbers(mean, channels) and _are_numbers(std, channels)):
        return None
    options = {"mean": np.tile(mean, width), "std": np.tile(std, width), "input_data_format": "channels_last"}
    result = _by_rows(threads, lambda rows: stock(rows, **options), pixels.reshape(height, 1, -1))
    return np.moveaxis(result.reshape(pixels.shape), 2, axis)


def _is_large(image: Any) -> bool:
    return type(image) is np.ndarray and image.dtype.kind in "uif" and image.ndim == 3 and image.size >= 4 * PART


def _are_numbers(values: Any, count: int) -> bool:
    is_list = isinstance(values, (list, tuple)) and len(values) == count
    return is_list and all(isinstance(value, (int, float)) for value in values)


def _by_rows(threads: Threads, step: Step, source: np.ndarray) -> np.ndarray:
    out = arrays.empty(source.shape, step(source[:1]).dtype)

    def work(rows: slice) -> None:
        out[rows] = step(source[rows])

    threads.divide(len(source), source.size // PART, work)
    return out
