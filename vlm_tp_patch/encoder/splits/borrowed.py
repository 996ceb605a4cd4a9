"""Gathers the ranks' shards of a tower's weights for one call, so that no rank has to keep the whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..ranks.group import Ranks
from ..ranks.protocol import together
from ..swaps import Swap

MOST_BYTES = 2**27  # in one all-gather, unless one weight is larger


class Shard(NamedTuple):
    table: dict[str, Any]  # a layer's parameters
    key: str
    axis: int
    runs: tuple[int, ...]  # along that axis; the whole has every rank's first run, then every rank's second, ...

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.key]


def bytes_needed(shards: Sequence[Shard], ranks: int) -> int:
    """For the whole weights, and for gathering them."""
    sizes = [sum(shard.tensor.nbytes for shard in batch) for batch in _batches(shards, ranks)]
    return ranks * sum(sizes) + (ranks + 1) * max(sizes, default=0)


def borrow(ranks: Ranks, shards: Sequence[Shard]) -> list[Swap]:
    """Every rank calls it. All the memory is agreed first, so that none fails between two all-gathers."""
    batches = list(_batches(shards, ranks.size))
    if not batches:
        return []

    def allocate() -> tuple[list[torch.Tensor], torch.Tensor]:
        wholes = []
        for batch in batches:
            shape = list(batch[0].tensor.shape)
            shape[batch[0].axis] *= ranks.size
            wholes.append(batch[0].tensor.new_empty(len(batch), *shape))
        largest = max(whole.nbytes for whole in wholes)
        return wholes, wholes[0].new_empty(largest + largest // ranks.size, dtype=torch.uint8)

    (wholes, room), _ = together(ranks, allocate)
    swaps: list[Swap] = []
    for batch, whole in zip(batches, wholes):
        parts, axis, start = [shard.tensor.data for shard in batch], batch[0].axis + 1, 0
        sent, received = room[whole.nbytes :][: whole.nbytes // ranks.size], room[: whole.nbytes]
        torch.stack(parts, out=sent.view(whole.dtype).view(len(parts), *parts[0].shape))
        ranks.gather_into(received, sent)
        rows = received.view(whole.dtype).view(ranks.size, len(parts), *parts[0].shape).movedim(0, axis)
        for run in batch[0].runs:
            joined = whole.narrow(axis, start * ranks.size, run * ranks.size).unflatten(axis, (ranks.size, run))
            joined.copy_(rows.narrow(axis + 1, start, run))
            start += run
        swaps += [(shard.table, shard.key, own) for shard, own in zip(batch, whole.unbind())]
    return swaps


def _batches(shards: Sequence[Shard], ranks: int) -> Iterator[list[Shard]]:
    """Like weights of many blocks travel together."""
    alike: dict[Any, list[Shard]] = {}
    for shard in shards:
        alike.setdefault((shard.tensor.shape, shard.tensor.dtype, shard.axis, shard.runs), []).append(shard)
    for kind in alike.values():
        count = max(1, MOST_BYTES // max(1, ranks * kind[0].tensor.nbytes))
        yield from (kind[start : start + count] for start in range(0, len(kind), count))
