"""How a block's arguments depend on the number of rows."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...distributed.sync import Unsupported
from .. import pytree

PACKED_SIZES = (*range(512, 8192, 512), *range(8192, 16384 + 1, 1024))  # in tokens
MOST_IMAGES = 16


class Rows(NamedTuple):
    """A tensor with one slice for each row. All axes before that one have length 1, so its first rows lie together."""

    axis: int
    after: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Any, count: int) -> Rows | None:
        if isinstance(value, torch.Tensor) and value.is_floating_point() and count in value.shape:
            axis = value.shape.index(count)
            if value.shape[:axis].numel() == 1:
                return cls(axis, tuple(value.shape[axis + 1 :]), value.dtype)
        return None

    def shape(self, count: int) -> tuple[int, ...]:
        return (*[1] * self.axis, count, *self.after)


class Passed:
    """Stands for an argument that a block may only hand on to attention. Any other use of it raises."""

    def __init__(self, index: int, value: Any, rows: int) -> None:
        is_integer = isinstance(value, torch.Tensor) and not value.is_floating_point() and value.dim() < 2
        self.index, self._rows, self._seen = index, rows, value if is_integer else None

    def example(self, count: int) -> torch.Tensor:
        """The segments' bounds or their greatest length, as first seen, for the first `count` rows."""
        seen = self._seen
        if seen is not None and seen.numel() == 1:
            return seen.clamp(max=count)
        if seen is None or seen[0] != 0 or seen[-1] != self._rows:
            raise Unsupported("a block takes more than tokens and the bounds of their segments")
        repeated = torch.cat([seen[:-1] + start for start in range(0, count, self._rows)])
        return torch.cat([repeated[repeated < count], seen.new_tensor([count])])


class Form(NamedTuple):
    keys: tuple[str, ...]  # of the last `values`
    values: tuple[Any, ...]  # Rows, Passed or a constant; the first is the tokens' Rows
    is_packed: bool

    @classmethod
    def candidates(cls, values: Sequence[Any], keys: tuple[str, ...]) -> list[Form]:
        """The likelier first. One image may look like packed tokens, but those come with bounds or positions."""
        x = values[0] if values else None
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() in (2, 3)):
            return []

        def signature(n: int, is_packed: bool) -> Form:
            specs = [v if pytree.is_constant(v) else Rows.of(v, n) or Passed(i, v, n) for i, v in enumerate(values)]
            return cls(keys, tuple(specs), is_packed)

        packed = [signature(x.shape[:-1].numel(), is_packed=True)] if x.dim() == 2 or 1 in x.shape[:2] else []
        stacked = [signature(len(x), is_packed=False)] if x.dim() == 3 and x.shape[1] > 1 else []
        return stacked + packed if all(map(pytree.is_constant, values[1:])) else packed + stacked

    @property
    def sizes(self) -> Sequence[int]:
        if self.is_packed:
            return PACKED_SIZES
        return range(1, min(MOST_IMAGES, PACKED_SIZES[-1] // self.values[0].after[0]) + 1)

    def size_for(self, count: int) -> int:
        """0 if there is none."""
        sizes = self.sizes
        return sizes[bisect.bisect_left(sizes, count)] if sizes and 0 < count <= sizes[-1] else 0

    def rows_in(self, values: Sequence[Any]) -> int:
        """If the call has this form."""
        shape, axis = getattr(values[0], "shape", ()) if values else (), self.values[0].axis
        return shape[axis] if len(shape) > axis else 0

    def fits(self, values: Sequence[Any], keys: tuple[str, ...], count: int) -> bool:
        def is_like(value: Any, own: Any) -> bool:
            if isinstance(own, Rows):
                return isinstance(value, torch.Tensor) and value.dtype == own.dtype and value.shape == own.shape(count)
            return not pytree.is_constant(value) if isinstance(own, Passed) else value is own or _equal(value, own)

        return keys == self.keys and len(values) == len(self.values) and all(map(is_like, values, self.values))

    def call(self, function: Any, values: Sequence[Any]) -> Any:
        positional = len(values) - len(self.keys)
        return function(*values[:positional], **dict(zip(self.keys, values[positional:])))


def _equal(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and value == constant
