"""How each tensor that a tower returns is concatenated from the outputs for shards of its batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

from ...distributed.sync import Unsupported

Shape = Sequence[int]
Shards = Sequence[Sequence[int]]  # the items of each rank that has any
NOT_CONSTANT = "an output that was the same for every shard in validation is not"


@dataclass(frozen=True)
class Concat:
    axis: int | None  # along which the items follow each other; None if every shard gives the same, full tensor
    rows_per_cost: Fraction | None = None  # None if each item has as many rows as any other
    dim_order: tuple[int, ...] = ()  # if the unsplit output is not contiguous; the caller may take a view of it

    @classmethod
    def candidates(cls, shape: Shape, costs: Sequence[int]) -> list[Concat]:
        """Return the ways in which items of these `costs` could make up a tensor of this `shape`."""
        axes = range(len(shape))
        by_cost = [cls(axis, Fraction(shape[axis], sum(costs))) for axis in axes] if len(set(costs)) > 1 else []
        return [cls(None), *map(cls, axes), *by_cost]

    def rows(self, shapes: Sequence[Shape], shards: Shards, costs: Sequence[int]) -> list[int]:
        """Return each item's length along the axis. Raises Unsupported unless that accounts for every shard's shape."""
        axis = self.axis
        if axis is None:
            if len(set(map(tuple, shapes))) > 1:
                raise Unsupported(NOT_CONSTANT)
            return []
        if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1 and axis < len(shapes[0]):
            if self.rows_per_cost is None:
                rows = [divmod(shapes[0][axis], len(shards[0]))] * len(costs)
            else:
                rows = [divmod(cost * self.rows_per_cost.numerator, self.rows_per_cost.denominator) for cost in costs]
            lengths = [sum(rows[item][0] for item in shard) for shard in shards]
            if lengths == [shape[axis] for shape in shapes] and not any(rest for _, rest in rows):
                return [length for length, _ in rows]
        raise Unsupported("an output does not grow in step with the items")

    def join(self, pieces: Sequence[torch.Tensor], shards: Shards, costs: Sequence[int]) -> torch.Tensor:
        """Return a new tensor with the items in their order, from one piece for each shard."""
        rows = self.rows([piece.shape for piece in pieces], shards, costs)
        if self.axis is None:
            if not all(torch.equal(piece, pieces[0]) for piece in pieces[1:]):
                raise Unsupported(NOT_CONSTANT)
            return pieces[0].clone()
        order = [item for shard in shards for item in shard]
        if order != sorted(order):
            by_item: dict[int, torch.Tensor] = {}
            for piece, shard in zip(pieces, shards):
                by_item.update(zip(shard, piece.split([rows[item] for item in shard], self.axis)))
            pieces = [by_item[item] for item in sorted(order)]
        joined = torch.cat(list(pieces), self.axis)
        if len(self.dim_order) != joined.dim():
            return joined
        return torch.empty_permuted(joined.shape, self.dim_order, dtype=joined.dtype, device=joined.device).copy_(
            joined
        )


@dataclass(frozen=True)
class OutputLayout:
    """What validation has shown about the output for one signature of call."""

    concats: tuple[Concat, ...]  # for each tensor of the output
    classes: dict[str, type]  # those that the output is made of
