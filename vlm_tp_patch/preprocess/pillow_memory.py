"""Gets pixels into and out of Pillow's memory with few copies, and without holding the GIL."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image

from .pillow import is_plain, left_as_stock, noise

STRIP_PIXELS = 1 << 18
ORIENTATION = 0x0112
CORE = type(Image.new("L", (1, 1)).im)  # what holds real pixels
KEPT_BLOCKS = 4  # of 16 MB. A photograph decodes a quarter sooner into pages that have been touched


def padded(image: Image.Image, rows: slice) -> np.ndarray:
    """Return some rows of a loaded RGB image as Pillow keeps them: (rows, width, 4), with an unused last channel."""
    first, last, _ = rows.indices(image.height)
    out = np.empty((last - first, image.width, 4), np.uint8)
    target = Image.frombuffer("RGBX", (image.width, len(out)), out, "raw", "RGBX", 0, 1)  # type: ignore[arg-type]
    target.im.paste(image.im, (0, -first, image.width, image.height - first))
    return out


def unpad(pixels: np.ndarray, out: np.ndarray) -> None:
    """Copy `pixels[..., :3]` to `out`, both contiguous. Each moves as a word, whose last byte the next overwrites."""
    words = pixels.view(np.uint32).reshape(-1)[:-1]
    np.ndarray(words.shape, np.uint32, out.data, strides=(3,))[:] = words
    out[-1, -1] = pixels[-1, -1, :3]


def export(image: Image.Image, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
    """Return some rows of a loaded RGB image as (rows, width, 3). `np.asarray` makes two copies, on new pages."""
    first, last, _ = rows.indices(image.height)
    out = np.empty((last - first, image.width, 3), np.uint8) if out is None else out
    step = max(1, STRIP_PIXELS // image.width)
    for row in range(0, len(out), step):
        unpad(padded(image, slice(first + row, min(first + row + step, last))), out[row : row + step])
    return out


@functools.cache
def can_export() -> bool:
    pixels = noise(400, 997, 3)
    with suppress(Exception):
        if np.array_equal(export(Image.fromarray(pixels), slice(7, None)), pixels[7:]):
            return True
    left_as_stock("Pillow's array interface")
    return False


def is_upright(image: Image.Image) -> bool:
    """An EXIF block that can't be read counts as a turn, which leaves the image to stock's code."""
    try:
        return image.getexif().get(ORIENTATION, 1) not in range(2, 9)
    except Exception:
        return False


def copy_on_write(image: Image.Image) -> Image.Image:
    """Return a copy that shares the pixels until it is changed. `image` itself must not change meanwhile."""
    shared = image._new(image.im)
    shared.readonly = 1
    return shared


def keep_freed_blocks() -> None:
    """Switch on Pillow's own pool of memory, unless the user has sized it."""
    if "PILLOW_BLOCKS_MAX" not in os.environ and not Image.core.get_blocks_max():
        Image.core.set_blocks_max(KEPT_BLOCKS)


@contextmanager
def without_a_copy(image: Image.Image) -> Iterator[None]:
    """For an image that nothing else holds. Where EXIF asks for no turn, turning it upright would copy its pixels."""

    def hand_over() -> Image.Image:
        image.load()
        return type(image).copy(image) if image.readonly else image._new(image.im)

    if is_plain(image) and image.format in ("JPEG", "PNG") and hasattr(image, "_new"):
        vars(image)["copy"] = hand_over
    try:
        yield
    finally:
        vars(image).pop("copy", None)
