"""Gathers the ranks' shards of a tower's weights for one call, so that no rank has to keep the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..distributed.group import Group
from ..distributed.sync import run_on_all_ranks
from .overrides import Override

MOST_BYTES = 2**27  # in one all-gather, unless one weight is larger
WORDS = torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8


class Shard(NamedTuple):
    table: dict[str, Any]  # a layer's parameters
    key: str
    axis: int
    runs: tuple[int, ...]  # along that axis; the whole has every rank's first run, then every rank's second, ...

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.key]


def bytes_needed(shards: Sequence[Shard], group: int) -> int:
    """For the whole weights, and for gathering them."""
    sizes = [sum(shard.tensor.nbytes for shard in batch) for batch in _batches(shards, group)]
    return group * sum(sizes) + (group + 1) * max(sizes, default=0)


def borrow(group: Group, shards: Sequence[Shard]) -> list[Override]:
    """Every rank calls it. All the memory is agreed first, so that none fails between two all-gathers."""
    with torch._C.DisableTorchFunction(), torch.no_grad():  # each look at one of vLLM's parameters is slow otherwise
        return _borrow(group, shards)


def _borrow(group: Group, shards: Sequence[Shard]) -> list[Override]:
    batches = list(_batches(shards, group.world_size))
    if not batches:
        return []

    def allocate() -> tuple[list[torch.Tensor], torch.Tensor]:
        wholes = []
        for batch in batches:
            shape = list(batch[0].tensor.shape)
            shape[batch[0].axis] *= group.world_size
            wholes.append(batch[0].tensor.new_empty(len(batch), *shape))
        largest = max(whole.nbytes for whole in wholes)
        return wholes, wholes[0].new_empty(largest + largest // group.world_size, dtype=torch.uint8)

    (wholes, room), _ = run_on_all_ranks(group, allocate)
    swaps: list[Override] = []
    for batch, whole in zip(batches, wholes):
        parts = [shard.tensor for shard in batch]
        sent, received = room[whole.nbytes :][: whole.nbytes // group.world_size], room[: whole.nbytes]
        torch.stack(parts, out=sent.view(whole.dtype).view(len(parts), *parts[0].shape))
        group.all_gather_into(received, sent)
        _join(received.view(group.world_size, -1), whole, batch[0])
        swaps += [Override(shard.table, shard.key, own) for shard, own in zip(batch, whole.unbind())]
    return swaps


def _join(received: torch.Tensor, whole: torch.Tensor, like: Shard) -> None:
    """From each rank's bytes into `whole`, a stack of weights. A strided copy takes as long for any size of value."""
    group, rows = len(received), whole.shape[: like.axis + 1].numel()
    lengths = [run * whole.stride(like.axis + 1) * whole.itemsize for run in like.runs]
    word = next(own for own in WORDS if math.gcd(*lengths) % own.itemsize == 0)
    counts = [length // word.itemsize for length in lengths]
    sources = received.view(word).view(group, rows, -1).split(counts, -1)
    targets = whole.view(-1).view(torch.uint8).view(word).view(rows, -1).split([group * n for n in counts], -1)
    for source, target in zip(sources, targets):
        target.unflatten(1, (group, -1)).copy_(source.transpose(0, 1))


def _batches(shards: Sequence[Shard], group: int) -> Iterator[list[Shard]]:
    """Like weights of many blocks travel together."""
    alike: dict[Any, list[Shard]] = {}
    for shard in shards:
        alike.setdefault((shard.tensor.shape, shard.tensor.dtype, shard.axis, shard.runs), []).append(shard)
    for kind in alike.values():
        count = max(1, MOST_BYTES // max(1, group * kind[0].tensor.nbytes))
        yield from (kind[start : start + count] for start in range(0, len(kind), count))
