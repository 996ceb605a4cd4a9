"""Pillow's resize in strips.

A resize is two passes: one changes the length of each row by itself, the other that of each column. Pillow rounds to
8 bits between them, so strips give its very bits if the passes run in its order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from ..telemetry import events
from ..telemetry.records import LEFT_AS_STOCK, Fallback
from .threads import ALONE, Threads

Size = tuple[int, int]
Resize = Callable[..., Image.Image]
OWNER = "image-preparation"
MODES = ("RGB", "L")
FILTERS = tuple(Image.Resampling[name] for name in ("BOX", "BILINEAR", "HAMMING", "BICUBIC", "LANCZOS"))
STRIP_PIXELS = 1 << 19
MIN_PIXELS = 1 << 20  # before or after. With fewer, strips can cost two cores more than they save
MAX_ASPECT = 32  # Pillow 12.2 has another order for much taller images
ORDERS: tuple[Callable[[Size, Size], bool], ...] = (
    lambda old, new: False,  # up to Pillow 12
    lambda old, new: old[1] - new[1] > max(0, 2 * (old[0] - new[0])),
)
# From 96x80. They lie on both sides of each place where a known release changes the order of its passes.
SAMPLE_SIZES = ((90, 67), (90, 68), (101, 79), (101, 83), (96, 41), (43, 80), (17, 9), (95, 9), (40, 170))


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@functools.cache
def _order() -> Callable[[Size, Size], bool] | None:
    """Return the rule in ORDERS that gives the installed Pillow's bits."""
    images = [Image.fromarray(noise(80, 96, *channels)) for channels in ((3,), ())]
    cases = [(image, size, resample) for image in images for size in SAMPLE_SIZES for resample in FILTERS]
    for order in ORDERS:
        ours = (resize(ALONE, Image.Image.resize, *case, order(case[0].size, case[1])) for case in cases)
        if all(own.tobytes() == Image.Image.resize(*case).tobytes() for own, case in zip(ours, cases)):
            return order
    left_as_stock("Pillow's resize")
    return None


def left_as_stock(name: str) -> None:
    events.publish(Fallback(OWNER, OWNER, f"{name} {LEFT_AS_STOCK}", "its check did not give stock's bits"))


def is_columns_first(old: Size, new: Size) -> bool | None:
    """Return whether Pillow changes the height before the width, or None if that is not known."""
    order = _order()
    return order(old, new) if order and max(*old, *new) <= MAX_ASPECT * min(*old, *new) else None


def is_plain(image: Any) -> bool:
    """Return whether `image` is of Pillow's own classes. Another may make its results or its bytes in its own way."""
    return isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.") and image.palette is None


def resize_in_strips(
    threads: Threads, stock: Resize, image: Image.Image, size: Any, resample: Any
) -> Image.Image | None:
    """Return `stock(image, size, resample)`, or None if strips would not give its bits or not be faster."""
    is_size = isinstance(size, (tuple, list)) and len(size) == 2 and all(type(side) is int for side in size)
    if not (is_size and is_plain(image) and image.mode in MODES and isinstance(resample, int) and resample in FILTERS):
        return None
    is_large = max(image.width * image.height, size[0] * size[1]) >= MIN_PIXELS
    if not (is_large and threads.are_free and tuple(size) != image.size):
        return None
    columns_first = is_columns_first(image.size, size)
    return None if columns_first is None else resize(threads, stock, image, size, resample, columns_first)


def resize(
    threads: Threads, stock: Resize, image: Image.Image, size: Size, resample: int, columns_first: bool
) -> Image.Image:
    image.load()
    result = image
    for axis in (1, 0) if columns_first else (0, 1):
        if result.size[axis] != size[axis]:
            result = _one_pass(threads, stock, result, axis, size[axis], resample)
    result.info = image.info.copy()
    return result


def _one_pass(threads: Threads, stock: Resize, image: Image.Image, axis: int, new: int, resample: int) -> Image.Image:
    """Give `axis` (0 is the width) the length `new`, in strips across the other."""

    def pair(along: int, across: int) -> Size:
        return (across, along) if axis else (along, across)

    old, breadth = image.size[axis], image.size[1 - axis]
    out = Image.new(image.mode, pair(new, breadth), None)

    def work(part: slice) -> None:
        strip = Image.new(image.mode, pair(old, part.stop - part.start), None)
        strip.paste(image, pair(0, -part.start))  # not `crop`, which has a size limit that a resize does not have
        out.paste(stock(strip, pair(new, part.stop - part.start), resample), pair(0, part.start))

    # More strips than threads for a large image, so that the allocator reuses their memory.
    threads.divide(breadth, max(2, threads.count, max(old, new) * breadth // STRIP_PIXELS), work)
    return out
