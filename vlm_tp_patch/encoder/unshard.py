"""All-gathers the ranks' shards of a tower's weights into full tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..distributed.group import Group
from ..distributed.sync import Unsupported, run_on_all_ranks

MAX_GATHER_BYTES = 2**27  # in one all-gather, unless one weight is larger


class Shard(NamedTuple):
    """This rank's part of a parameter.

    Along `axis`, it holds one of each section: a fused QKV projection has three. The full weight has every rank's part
    of the first section, then every rank's part of the second, and so on.
    """

    layer: nn.Module
    name: str
    axis: int
    sections: tuple[int, ...]  # their lengths on one rank

    @property
    def tensor(self) -> torch.Tensor:
        return self.layer._parameters[self.name]  # type: ignore[return-value]


class FullWeights:
    """The full tensors for `shards`. Like weights of many blocks share one allocation, and travel together."""

    def __init__(self, group: Group, shards: Sequence[Shard]) -> None:
        self.group, self._buckets = group, list(_buckets(shards, group.world_size))
        self._stacks: list[torch.Tensor] = []  # for each bucket: (its weights, *their full shape)
        self.tensors: dict[tuple[nn.Module, str], torch.Tensor] = {}  # by layer and name; empty before `gather`

    @property
    def bytes_needed(self) -> int:
        """For the full weights, and the workspace that gathering them takes."""
        sizes = [sum(shard.tensor.nbytes for shard in bucket) for bucket in self._buckets]
        return self.group.world_size * sum(sizes) + (self.group.world_size + 1) * max(sizes, default=0)

    def gather(self) -> None:
        """Fill `tensors` from the shards as they are now, in place after the first time. Every rank calls it."""
        with torch._C.DisableTorchFunction(), torch.inference_mode():  # vLLM's parameters are slow to read otherwise
            # All memory is agreed first, so that no rank fails between two all-gathers.
            (self._stacks, workspace), _ = run_on_all_ranks(self.group, self._allocate)
            for bucket, stack in zip(self._buckets, self._stacks):
                parts, world_size = [shard.tensor for shard in bucket], self.group.world_size
                rows = workspace[: stack.nbytes + stack.nbytes // world_size].view(world_size + 1, -1)
                typed = rows.view(stack.dtype).view(world_size + 1, len(parts), *parts[0].shape)
                torch.stack(parts, out=typed[-1])
                self.group.all_gather_into(rows[:-1].view(-1), rows[-1])
                _interleave(typed[:-1], stack, bucket[0])
                for shard, tensor in zip(bucket, stack.unbind()):
                    self.tensors.setdefault((shard.layer, shard.name), tensor)

    def free(self) -> None:
        self._stacks, self.tensors = [], {}

    def _allocate(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return the stacks, and a workspace for one all-gather."""
        stacks = []
        for index, bucket in enumerate(self._buckets):
            like, shape = bucket[0].tensor, [len(bucket), *bucket[0].tensor.shape]
            shape[1 + bucket[0].axis] *= self.group.world_size
            stacks.append(self._stacks[index] if self._stacks else like.new_empty(shape))
            if len(set(map(_kind, bucket))) > 1 or (list(stacks[-1].shape), stacks[-1].dtype) != (shape, like.dtype):
                raise Unsupported("the shapes or dtypes of its weights have changed")
        largest = max((stack.nbytes for stack in stacks), default=0)
        device = stacks[0].device if stacks else None
        return stacks, torch.empty(largest + largest // self.group.world_size, dtype=torch.uint8, device=device)


def _interleave(received: torch.Tensor, stack: torch.Tensor, like: Shard) -> None:
    """Copy the ranks' shards from `received` (world_size, weights, *a shard's shape) to their places in `stack`."""
    world_size, axis = len(received), 1 + like.axis
    targets = stack.split([world_size * length for length in like.sections], axis)
    for source, target in zip(received.split(list(like.sections), 1 + axis), targets):
        target.unflatten(axis, (world_size, -1)).copy_(source.movedim(0, axis))


def _kind(shard: Shard) -> Any:
    return shard.tensor.shape, shard.tensor.dtype, shard.axis, shard.sections


def _buckets(shards: Sequence[Shard], world_size: int) -> Iterator[list[Shard]]:
    by_kind: dict[Any, list[Shard]] = {}
    for shard in shards:
        by_kind.setdefault(_kind(shard), []).append(shard)
    for alike in by_kind.values():
        count = max(1, MAX_GATHER_BYTES // max(1, world_size * alike[0].tensor.nbytes))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))
