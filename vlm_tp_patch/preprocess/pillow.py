"""Pillow's resize, and its hand-over to numpy, in strips.

A resize is two passes: one changes the length of each row by itself, the other that of each column. Pillow rounds to
8 bits between them, so strips give its very bits if the passes run in its order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from . import arrays
from .threads import Threads

Size = tuple[int, int]
Resize = Callable[..., Image.Image]
MODES = ("RGB", "L")
FILTERS = tuple(Image.Resampling[name] for name in ("BOX", "BILINEAR", "HAMMING", "BICUBIC", "LANCZOS"))
PART_PIXELS = 1 << 16
EXPORT_PIXELS, EXPORT_PIXELS_FOR_TWO = 1 << 19, 1 << 22  # two threads gain only where the allocator gives new pages
MOST_ASPECT = 32  # Pillow 12.2 has another order for much taller images


def never_columns_first(old: Size, new: Size) -> bool:
    """Up to Pillow 12."""
    return False


def columns_first_if_much_lower(old: Size, new: Size) -> bool:
    """Pillow 13."""
    return old[1] - new[1] > max(0, 2 * (old[0] - new[0]))


ORDERS = (never_columns_first, columns_first_if_much_lower)


def _is_plain(image: Image.Image) -> bool:
    """Another's subclass may make its results or its bytes in its own way."""
    return type(image).__module__.startswith("PIL.") and image.palette is None


def can_resize(image: Image.Image, size: Any, resample: Any) -> bool:
    is_size = isinstance(size, (tuple, list)) and len(size) == 2 and all(type(side) is int for side in size)
    if not (is_size and _is_plain(image) and image.mode in MODES and isinstance(resample, int) and resample in FILTERS):
        return False
    sides = (*image.size, *size)
    is_large = max(image.width * image.height, size[0] * size[1]) >= 2 * PART_PIXELS
    return is_large and tuple(size) != image.size and max(sides) <= MOST_ASPECT * min(sides)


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
        strip = _cut(image, pair(0, part.start), pair(old, part.stop - part.start))
        out.paste(stock(strip, pair(new, part.stop - part.start), resample), pair(0, part.start))

    pixels = max(old, new) * breadth
    threads.divide(breadth, max(2, _strips(threads, pixels, PART_PIXELS)), work)
    return out


def can_export(threads: Threads, image: Image.Image) -> bool:
    least = EXPORT_PIXELS if threads.count > 2 else EXPORT_PIXELS_FOR_TWO
    return _is_plain(image) and image.mode == "RGB" and image.width * image.height >= least


def export(threads: Threads, image: Image.Image) -> dict[str, Any]:
    """The image's `__array_interface__`. Pillow's own makes two copies, each on pages that are new."""
    image.load()
    out = arrays.empty((image.height, image.width, 3), np.uint8)

    def work(rows: slice) -> None:
        strip = _cut(image, (0, rows.start), (image.width, rows.stop - rows.start))
        out[rows].reshape(-1)[:] = np.frombuffer(strip.tobytes(), np.uint8)

    threads.divide(image.height, _strips(threads, image.width * image.height, 4 * PART_PIXELS), work)
    return {"version": 3, "data": out.data.toreadonly(), "shape": out.shape, "typestr": out.dtype.str}


def _strips(threads: Threads, pixels: int, least: int) -> int:
    """One for each thread; and more for a large image, so that the allocator reuses their memory."""
    return max(arrays.parts_for(threads, pixels, least), pixels // (8 * PART_PIXELS))


def _cut(image: Image.Image, corner: Size, size: Size) -> Image.Image:
    """Not `crop`, which has a size limit that a resize does not have."""
    strip = Image.new(image.mode, size, None)
    strip.paste(image, (-corner[0], -corner[1]))
    return strip


@contextmanager
def without_a_copy(image: Image.Image) -> Iterator[None]:
    """For an image that nothing else holds. Where EXIF asks for no turn, turning it upright would copy its pixels."""

    def hand_over() -> Image.Image:
        image.load()
        return type(image).copy(image) if image.readonly else image._new(image.im)

    if _is_plain(image) and image.format == "JPEG" and hasattr(image, "_new"):
        vars(image)["copy"] = hand_over
    try:
        yield
    finally:
        vars(image).pop("copy", None)
