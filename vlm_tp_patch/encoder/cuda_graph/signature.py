"""The signature of a call: which of its arguments grow with the number of rows, and which are constant.

A row is one token if the images are packed, as (tokens, width) with perhaps an axis of length 1. It is one image if
they are stacked, as (images, ...). A graph's size is its number of rows. Only packed calls are padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...distributed.sync import Unsupported
from .. import pytree

PACKED_SIZES = (*range(512, 8192, 512), *range(8192, 16384 + 1, 1024))  # in tokens
MAX_IMAGES = 16
MAX_WINDOW = 256  # tokens; segments up to this length are taken for windows, whose length does not grow with the image
MAX_SEGMENTS, TOKENS_PER_WINDOW = 64, 32  # a graph has room for so many images or frames, and for such windows


class RowSpec(NamedTuple):
    """A tensor shaped (1, ..., 1, rows, *row_shape), whose first rows are therefore contiguous."""

    axis: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Any, rows: int) -> RowSpec | None:
        if (
            isinstance(value, torch.Tensor)
            and (value.is_floating_point() or value.is_complex())
            and rows in value.shape
        ):
            axis = value.shape.index(rows)
            if value.shape[:axis].numel() == 1:
                return cls(axis, tuple(value.shape[axis + 1 :]), value.dtype)
        return None

    def shape(self, rows: int) -> tuple[int, ...]:
        return (*[1] * self.axis, rows, *self.row_shape)

    def fits(self, value: Any, rows: int, size: int) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == self.dtype and value.shape == self.shape(rows)


class CuSeqlens(NamedTuple):
    """The bounds of attention's segments. A graph's are padded with empty segments."""

    window: int  # the longest that a segment can be, or 0 if it may span the call
    dtype: torch.dtype

    def capacity(self, size: int) -> int:
        return 1 + MAX_SEGMENTS + (size // TOKENS_PER_WINDOW if self.window else 0)

    def example(self, rows: int) -> list[int]:
        """Return windows, or else a small image and a large one."""
        return [*range(0, rows, self.window), rows] if self.window else [0, rows // 7, rows]

    def fits(self, value: Any, rows: int, size: int) -> bool:
        is_alike = isinstance(value, torch.Tensor) and value.dtype == self.dtype and value.dim() == 1
        return is_alike and 1 < len(value) <= self.capacity(size)


class MaxSeqlen(NamedTuple):
    """The longest segment's length. Attention kernels only size their launch by it, so a graph gets an upper bound."""

    window: int
    dtype: torch.dtype | None  # None for an int

    def holding(self, length: int) -> Any:
        return length if self.dtype is None else torch.tensor(length, dtype=self.dtype, device="cpu")

    def fits(self, value: Any, rows: int, size: int) -> bool:
        if not (isinstance(value, torch.Tensor) and value.numel() == 1 if self.dtype else type(value) is int):
            return False
        return not self.window or int(value) <= self.window


SPECS = RowSpec, CuSeqlens, MaxSeqlen


class Signature(NamedTuple):
    """The calls that a function's graphs serve. A call's `values` are its positional, then its keyword arguments."""

    keywords: tuple[str, ...]  # the names of the last values
    specs: tuple[Any, ...]  # for each value one of SPECS, or the constant itself; a RowSpec comes first
    is_packed: bool

    @classmethod
    def of_block(cls, values: Sequence[Any], keywords: tuple[str, ...]) -> Signature:
        """Return the signature of a transformer block's call. Its tokens are packed if they come with cu_seqlens."""
        x = values[0] if values else None
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() in (2, 3)):
            raise Unsupported("a block's first argument is not its tokens")
        tokens = x.shape[:-1].numel()
        bounds = [value for value in values if _is_cu_seqlens(value, tokens) and value.device == x.device]
        if not bounds and (x.dim() == 2 or x.shape[1] == 1):
            raise Unsupported("a block takes packed tokens without cu_seqlens")
        rows, longest = (tokens, int(bounds[0].diff().max())) if bounds else (len(x), 0)
        window = longest if len(bounds) == 1 and longest <= MAX_WINDOW and len(bounds[0]) > 5 else 0

        def spec(value: Any) -> Any:
            if any(value is found for found in bounds):
                return CuSeqlens(window, value.dtype)
            if bounds and _is_max_seqlen(value, longest):
                return MaxSeqlen(window, getattr(value, "dtype", None))
            if pytree.is_constant(value):
                return value
            if found := RowSpec.of(value, rows):
                return found
            raise Unsupported("a block takes more than tokens, their positions and their cu_seqlens")

        return cls(keywords, tuple(map(spec, values)), bool(bounds))

    @property
    def block_sizes(self) -> Sequence[int]:
        if self.is_packed:
            return PACKED_SIZES
        return range(1, min(MAX_IMAGES, PACKED_SIZES[-1] // self.specs[0].row_shape[0]) + 1)

    def rows_in(self, values: Sequence[Any]) -> int:
        """Return a call's number of rows, which means something only if the call `matches`."""
        shape, axis = getattr(values[0], "shape", ()) if values else (), self.specs[0].axis
        return shape[axis] if len(shape) > axis else 0

    def matches(self, values: Sequence[Any], keywords: tuple[str, ...], rows: int, size: int) -> bool:
        def fits(value: Any, spec: Any) -> bool:
            if isinstance(spec, SPECS):
                return spec.fits(value, rows, size)
            return value is spec or (type(value) is type(spec) and value == spec)

        return keywords == self.keywords and len(values) == len(self.specs) and all(map(fits, values, self.specs))

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        positional = len(values) - len(self.keywords)
        return function(*values[:positional], **dict(zip(self.keywords, values[positional:])))


def _is_cu_seqlens(value: Any, tokens: int) -> bool:
    is_vector = isinstance(value, torch.Tensor) and value.dim() == 1 and len(value) > 1
    return is_vector and not value.is_floating_point() and value[0] == 0 and value[-1] == tokens


def _is_max_seqlen(value: Any, longest: int) -> bool:
    """vLLM passes a tensor with 0 to a kernel that has no use for it."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_floating_point() and int(value) in (0, longest)
    return type(value) is int and value == longest
