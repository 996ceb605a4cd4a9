"""How a block's arguments depend on the number of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import trees

MOST_TOKENS, STEP = 8192, 512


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

    def __init__(self, index: int) -> None:
        self.index = index


class Form(NamedTuple):
    keys: tuple[str, ...]  # of the last `values`
    values: tuple[Any, ...]  # Rows, Passed or a constant; the first is the tokens' Rows
    is_packed: bool

    @classmethod
    def candidates(cls, values: Sequence[Any], keys: tuple[str, ...]) -> list[Form]:
        """One call does not tell a single stacked image from packed tokens, so the trial has to."""
        x = values[0] if values else None
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() in (2, 3)):
            return []
        counts = {True: x.shape[:-1].numel()} if x.dim() == 2 or 1 in x.shape[:2] else {}
        if x.dim() == 3 and x.shape[1] > 1:
            counts[False] = len(x)

        def described(count: int) -> tuple[Any, ...]:
            return tuple(v if trees.is_constant(v) else Rows.of(v, count) or Passed(i) for i, v in enumerate(values))

        return [cls(keys, described(count), is_packed) for is_packed, count in counts.items()]

    @property
    def sizes(self) -> range:
        return range(STEP, MOST_TOKENS + 1, STEP) if self.is_packed else range(1, self._most_images + 1)

    @property
    def _most_images(self) -> int:
        return min(MOST_TOKENS // self.values[0].after[0], MOST_TOKENS // STEP)

    def size_for(self, count: int) -> int:
        return -(-count // STEP) * STEP if self.is_packed else count

    def count_in(self, values: Sequence[Any], keys: tuple[str, ...]) -> int:
        """The rows of a call, or 0 if it has another form."""
        first = self.values[0]
        if keys != self.keys or len(values) != len(self.values) or getattr(values[0], "ndim", 0) <= first.axis:
            return 0
        count = values[0].shape[first.axis]
        for value, own in zip(values, self.values):
            if isinstance(own, Rows):
                fits = isinstance(value, torch.Tensor) and value.dtype == own.dtype and value.shape == own.shape(count)
            else:
                fits = not trees.is_constant(value) if isinstance(own, Passed) else value is own or _equal(value, own)
            if not fits:
                return 0
        return count

    def call(self, function: Any, values: Sequence[Any]) -> Any:
        positional = len(values) - len(self.keys)
        return function(*values[:positional], **dict(zip(self.keys, values[positional:])))


def _equal(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and value == constant
