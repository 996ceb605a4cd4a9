"""The integer weights with which Pillow and torch resize 8-bit pixels.

Both resize the rows and the columns in turn. An output is a weighted sum of neighbours in fixed point, rounded to
8 bits. The weights are computed in doubles, so their order of operations matters where one is rounded near a tie.
"""

from __future__ import annotations

import functools
import platform
from typing import NamedTuple

import numpy as np

PILLOW, TORCH = "pillow", "torch"
SUPPORT = {"bilinear": 1, "bicubic": 2, "lanczos": 3}  # a kernel's radius in pixels
MAX_BITS = 22


class Weights(NamedTuple):
    first: np.ndarray  # (new,): each output's first input
    values: np.ndarray  # (taps, new): the weights from there on, which are 0 past the edge
    bits: int  # after the point
    is_certain: bool  # the last bits of a double can't have changed any of them


@functools.lru_cache(256)
def weights(old: int, new: int, library: str, kernel: str) -> Weights:
    scale = old / new
    stretch = max(scale, 1.0)
    centre, radius = (np.arange(new) + 0.5) * scale, SUPPORT[kernel] * stretch
    first = np.maximum((centre - radius + 0.5).astype(np.int32), 0)
    last = np.minimum((centre + radius + 0.5).astype(np.int32), old)
    index = first + np.arange((last - first).max())[:, None]
    real = _kernel(kernel, np.abs((index - centre + 0.5) * (1 / stretch))) * (index < last)
    real /= real.cumsum(0)[-1]  # summed in order, as the libraries do
    bits = MAX_BITS
    if library == TORCH:  # its weights have 16 bits
        bits = next((bits for bits in range(MAX_BITS) if real.max() * (2 << bits) + 0.5 >= 1 << 15), MAX_BITS)
    scaled = np.abs(real) * (1 << bits)
    # A compiler may fuse the product into the distance from the centre. Pillow's builds for x86 have no such operation.
    may_fuse = library == TORCH or platform.machine() != "x86_64"
    is_tie = np.abs(scaled % 1 - 0.5) < (1 << bits) * 1e-15 * (old if may_fuse else 4)
    is_exact = kernel != "lanczos" and (scale * 256).is_integer() and (256 / stretch).is_integer()
    values = np.copysign(np.floor(scaled + 0.5), real).astype(np.int32)
    return Weights(first, values, bits, is_exact or not is_tie.any())


def _kernel(name: str, x: np.ndarray) -> np.ndarray:
    if name == "bilinear":
        return np.maximum(1 - x, 0)
    if name == "bicubic":  # Keys' kernel with a = -0.5
        return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)
