"""The signature of a block's call: which of its arguments grow with the number of rows, and which are constant.

A row is one token if the images are packed, as (tokens, width) with perhaps an axis of length 1. It is one image if
they are stacked, as (images, tokens, width). A graph's size is its number of rows; a call is padded to the next size.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...distributed.sync import Unsupported
from .. import pytree

PACKED_SIZES = (*range(512, 8192, 512), *range(8192, 16384 + 1, 1024))  # in tokens
MAX_IMAGES = 16


class RowSpec(NamedTuple):
    """A tensor shaped (1, ..., 1, rows, *row_shape), whose first rows are therefore contiguous."""

    axis: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Any, rows: int) -> RowSpec | None:
        if isinstance(value, torch.Tensor) and value.is_floating_point() and rows in value.shape:
            axis = value.shape.index(rows)
            if value.shape[:axis].numel() == 1:
                return cls(axis, tuple(value.shape[axis + 1 :]), value.dtype)
        return None

    def shape(self, rows: int) -> tuple[int, ...]:
        return (*[1] * self.axis, rows, *self.row_shape)


class AttentionArg:
    """A placeholder for an argument, such as cu_seqlens, that a block may only pass to attention. Other uses raise."""

    def __init__(self, index: int, value: Any, rows: int) -> None:
        is_integer = isinstance(value, torch.Tensor) and not value.is_floating_point() and value.dim() < 2
        self.index, self._rows, self._seen = index, rows, value if is_integer else None

    def example(self, rows: int) -> torch.Tensor:
        """Return max_seqlen or cu_seqlens for `rows` tokens, by repeating the segments of the observed call."""
        seen = self._seen
        if seen is not None and seen.numel() == 1:
            return seen.clamp(max=rows)
        if seen is None or seen[0] != 0 or seen[-1] != self._rows:
            raise Unsupported("a block takes more than tokens and their cu_seqlens")
        repeated = torch.cat([seen[:-1] + start for start in range(0, rows, self._rows)])
        return torch.cat([repeated[repeated < rows], seen.new_tensor([rows])])


class BlockSignature(NamedTuple):
    """The calls that a block's graphs can serve. A call's `values` are its positional, then its keyword arguments."""

    keywords: tuple[str, ...]  # the names of the last values
    specs: tuple[Any, ...]  # for each value a RowSpec, an AttentionArg or the constant itself; the tokens come first
    is_packed: bool

    @classmethod
    def candidates(cls, values: Sequence[Any], keywords: tuple[str, ...]) -> list[BlockSignature]:
        """Return the signatures that a call may have, the likelier first.

        (1, tokens, width) may be one stacked image or packed tokens, but those come with cu_seqlens or positions.
        """
        x = values[0] if values else None
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() in (2, 3)):
            return []

        def signature(rows: int, is_packed: bool) -> BlockSignature:
            specs = [
                value if pytree.is_constant(value) else RowSpec.of(value, rows) or AttentionArg(index, value, rows)
                for index, value in enumerate(values)
            ]
            return cls(keywords, tuple(specs), is_packed)

        packed = [signature(x.shape[:-1].numel(), is_packed=True)] if x.dim() == 2 or 1 in x.shape[:2] else []
        stacked = [signature(len(x), is_packed=False)] if x.dim() == 3 and x.shape[1] > 1 else []
        return stacked + packed if all(map(pytree.is_constant, values[1:])) else packed + stacked

    @property
    def sizes(self) -> Sequence[int]:
        if self.is_packed:
            return PACKED_SIZES
        return range(1, min(MAX_IMAGES, PACKED_SIZES[-1] // self.specs[0].row_shape[0]) + 1)

    def size_for(self, rows: int) -> int:
        """Return the smallest graph size that holds `rows`, or 0 if none does."""
        sizes = self.sizes
        return sizes[bisect.bisect_left(sizes, rows)] if sizes and 0 < rows <= sizes[-1] else 0

    def rows_in(self, values: Sequence[Any]) -> int:
        """Return a call's number of rows, which means something only if the call `matches`."""
        shape, axis = getattr(values[0], "shape", ()) if values else (), self.specs[0].axis
        return shape[axis] if len(shape) > axis else 0

    def matches(self, values: Sequence[Any], keywords: tuple[str, ...], rows: int) -> bool:
        def fits(value: Any, spec: Any) -> bool:
            if isinstance(spec, RowSpec):
                return isinstance(value, torch.Tensor) and value.dtype == spec.dtype and value.shape == spec.shape(rows)
            if isinstance(spec, AttentionArg):
                return not pytree.is_constant(value)
            return value is spec or (type(value) is type(spec) and value == spec)

        return keywords == self.keywords and len(values) == len(self.specs) and all(map(fits, values, self.specs))

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        positional = len(values) - len(self.keywords)
        return function(*values[:positional], **dict(zip(self.keywords, values[positional:])))
