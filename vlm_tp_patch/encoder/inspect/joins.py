"""How each tensor that a tower returns is put together from those of the shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

from ...distributed.sync import Unsupported

Shape = Sequence[int]
Shares = Sequence[Sequence[int]]  # the items of each rank that has any


@dataclass(frozen=True)
class Concat:
    axis: int | None  # along which the items follow each other; None if every share gives the whole tensor
    rows_per_cost: Fraction | None = None  # None if each item has as many rows as any other

    @classmethod
    def candidates(cls, whole: Shape, costs: Sequence[int]) -> list[Concat]:
        axes = range(len(whole))
        by_cost = [cls(axis, Fraction(whole[axis], sum(costs))) for axis in axes] if len(set(costs)) > 1 else []
        return [cls(None), *map(cls, axes), *by_cost]

    def rows(self, shapes: Sequence[Shape], shares: Shares, costs: Sequence[int]) -> list[int]:
        """Each item's length along the axis. Raises Unsupported unless that accounts for every share's shape."""
        axis = self.axis
        if axis is None:
            if len(set(map(tuple, shapes))) > 1:
                raise Unsupported("an output that was the same for every share in its trial is not")
            return []
        if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1 and axis < len(shapes[0]):
            if self.rows_per_cost is None:
                rows = [divmod(shapes[0][axis], len(shares[0]))] * len(costs)
            else:
                rows = [divmod(cost * self.rows_per_cost.numerator, self.rows_per_cost.denominator) for cost in costs]
            lengths = [sum(rows[item][0] for item in share) for share in shares]
            if lengths == [shape[axis] for shape in shapes] and not any(rest for _, rest in rows):
                return [length for length, _ in rows]
        raise Unsupported("an output does not grow in step with the items")

    def join(self, pieces: Sequence[torch.Tensor], shares: Shares, costs: Sequence[int]) -> torch.Tensor:
        """A new tensor, from one piece for each share."""
        rows = self.rows([piece.shape for piece in pieces], shares, costs)
        if self.axis is None:
            if not all(torch.equal(piece, pieces[0]) for piece in pieces[1:]):
                raise Unsupported("an output that was the same for every share in its trial is not")
            return pieces[0].clone()
        order = [item for share in shares for item in share]
        if order != sorted(order):
            found: dict[int, torch.Tensor] = {}
            for piece, share in zip(pieces, shares):
                found.update(zip(share, piece.split([rows[item] for item in share], self.axis)))
            pieces = [found[item] for item in sorted(order)]
        return torch.cat(list(pieces), self.axis)


@dataclass(frozen=True)
class OutputLayout:
    """What a trial has shown about one form of call."""

    joins: tuple[Concat, ...]  # for each tensor of the output
    classes: dict[str, type]  # those that the output is made of
