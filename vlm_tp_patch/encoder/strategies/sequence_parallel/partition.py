"""Assigns a range of the tokens to each rank."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from ....distributed.graph_break import Collective, graph_break
from ....distributed.sync import Unsupported
from ...attend import Segments
from ...cost_model import bounds_along_segments


@dataclass(frozen=True)
class Partition:
    """Rank r has the tokens from bounds[r] to bounds[r + 1], after a copy of those before bounds[0].

    That prefix holds the class and register tokens of a tower which gives rotary positions to the others alone.
    """

    bounds: tuple[int, ...]
    cuts_no_segment: bool = False

    @classmethod
    def of(cls, total: int, prefix: int, world_size: int, segments: Sequence[int] = ()) -> Partition:
        """Partition `total` tokens. `segments` are the lengths of frames or windows, which are best left uncut."""
        count = total - prefix
        if count < world_size:
            raise Unsupported("it has fewer tokens than there are ranks")
        if bounds := bounds_along_segments(segments, world_size):
            return cls(bounds, cuts_no_segment=True)
        longest = -(-count // world_size)
        if longest * (world_size - 1) < count:  # with all the padding at the end, the gathered rows need no copy
            return cls((*range(prefix, total, longest), total))
        return cls(tuple(prefix + count * rank // world_size for rank in range(world_size + 1)))

    @property
    def prefix(self) -> int:
        return self.bounds[0]

    @property
    def total(self) -> int:
        return self.bounds[-1]

    @cached_property
    def lengths(self) -> list[int]:
        """Each rank's number of tokens, with the prefix."""
        return [self.prefix + end - start for start, end in zip(self.bounds, self.bounds[1:])]

    def cut(self, x: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
        """Return the shard of `rank`. Along `axis`, `x` has a row for each token, or for each after the prefix."""
        missing = self.total - x.shape[axis]
        local = x.narrow(axis, self.bounds[rank] - missing, self.bounds[rank + 1] - self.bounds[rank])
        return local if missing == self.prefix else torch.cat([x.narrow(axis, 0, self.prefix), local], axis)

    def gather(self, all_gather: Collective, *local: torch.Tensor) -> Sequence[torch.Tensor]:
        """All-gather tensors of one shape, (items, local tokens, ...), into views shaped (items, all tokens, ...)."""
        (items, count, *rest), lengths = local[0].shape, self.lengths
        longest = max(lengths)
        sent = local[0].new_empty(longest, items, len(local), *rest)
        torch.stack([x.transpose(0, 1) for x in local], 2, out=sent[:count])
        rows = sent.new_empty(len(lengths) * longest, *sent.shape[1:])
        graph_break(all_gather, rows, sent)
        if self.prefix or min(lengths[:-1]) < longest:
            parts = [part[self.prefix : length] for part, length in zip(rows.split(longest), lengths)]
            rows = torch.cat([rows[: self.prefix], *parts])
        return rows[: self.total].transpose(0, 1).unbind(2)

    def seen_from(self, rank: int, segments: Sequence[int]) -> tuple[Segments, slice]:
        """Return the segments that hold tokens of `rank`, and where their keys are among all keys."""
        start, end = self.bounds[rank : rank + 2]
        edges = [0, *accumulate(segments)]
        edges = edges[bisect.bisect_right(edges, start) - 1 : bisect.bisect_left(edges, end) + 1]
        spans = list(zip(edges, edges[1:]))
        queries = [min(last, end) - max(first, start) for first, last in spans]
        return Segments(queries, [last - first for first, last in spans]), slice(edges[0], edges[-1])
