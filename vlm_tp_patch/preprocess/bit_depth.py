"""Scales 16-bit grey images to 8 bits, as Pillow's decoders do for colour. Its `convert` clips them instead."""

from __future__ import annotations

import numpy as np
from PIL import Image


def to_8_bits(image: Image.Image) -> Image.Image:
    """Return the high bytes of a 16-bit grey image, with its transparency and `info`, or any other image as it is.

    So is one whose values all fit in 8 bits, as in a saved array of integers. Its high bytes would be all black.
    """
    if not image.mode.startswith("I"):
        return image
    values, info = np.asarray(image), dict(image.info)
    # Mode I has 32 bits and no range of its own. Pillow uses it for 16-bit PGMs, and before 10.3 for such PNGs.
    if values.min(initial=0) < 0 or not 255 < values.max(initial=0) < 2**16:
        return image
    reduced = Image.fromarray((values >> 8).astype(np.uint8))
    if (transparent := info.pop("transparency", None)) is not None:
        reduced.putalpha(Image.fromarray(values != transparent))
    reduced.info = info
    return reduced
