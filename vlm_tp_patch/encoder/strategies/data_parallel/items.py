"""Data parallelism over the items of vLLM's encoder call. Its contract makes them independent: nothing to validate."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ....distributed.ragged import RaggedGather, RaggedLayout, TensorSpec
from ....distributed.sync import Unsupported, on_local_shard, run_on_all_ranks
from ....telemetry.records import RUNS_AS_STOCK, RUNS_UNSPLIT
from ...batch import Encode, ItemBatch
from ...validate.randomness import RandomState
from ...validate.user_hooks import all_hook_tables, foreign_hooks, without_collectives
from ..base import Offer, SharedState
from . import Shards, data_parallel_offer
from .on_replica import OnReplica, Sample


class ItemDataParallel:
    """`model` holds every module that encoding runs, which may be more than the tower.

    Without `clones_outputs`, any one item's output keeps the memory of the entire all-gather.
    """

    consequence = RUNS_UNSPLIT

    def __init__(self, state: SharedState, model: nn.Module, clones_outputs: bool = False) -> None:
        self.state, self.model, self.clones_outputs = state, model, clones_outputs

    @cached_property
    def _hook_tables(self) -> list[dict[int, Any]]:
        return all_hook_tables(self.model)

    @staticmethod
    def key(name: str) -> Hashable:
        return "data parallel", name

    def offer(self, batch: ItemBatch, encode: Encode | None = None) -> Offer:
        """`encode` runs this rank's items in place of `batch.encode`."""
        self.state.validations.check(self.key(batch.name))
        run = partial(self._run, batch, encode or batch.encode)
        return data_parallel_offer(self.state, batch, run, self.key(batch.name))

    def _run(self, batch: ItemBatch, encode: Encode, shards: Shards) -> list[torch.Tensor]:
        group, random = self.state.group, RandomState(batch.device)
        local = shards[group.rank]

        def encode_local() -> list[torch.Tensor]:
            with on_local_shard(), group.forbid_collectives(), without_collectives(foreign_hooks(self._hook_tables)):
                outputs = list(encode(local)) if local else []
            if random.has_moved():  # the ranks' generators would drift apart
                raise Unsupported("it draws random numbers")
            if len(outputs) != len(local) or not all(map(torch.is_tensor, outputs)):
                raise Unsupported("it does not return one tensor for each item")
            return outputs

        def in_order(by_rank: list[list[torch.Tensor]]) -> list[torch.Tensor]:
            by_item = {item: x for shard, tensors in zip(shards, by_rank) for item, x in zip(shard, tensors)}
            return [by_item[item].clone() if self.clones_outputs else by_item[item] for item in range(batch.num_items)]

        try:
            outputs, specs = run_on_all_ranks(group, encode_local, lambda tensors: list(map(TensorSpec.of, tensors)))
        except Exception:
            random.restore()
            raise
        return RaggedGather.allocate(group, RaggedLayout(specs, batch.device), outputs).run(in_order)


class ItemsOnReplica:
    """Runs `inner` on the replica. Each rank's smallest item is the sample that is compared with stock."""

    consequence = RUNS_AS_STOCK

    def __init__(self, on_replica: OnReplica, inner: ItemDataParallel) -> None:
        self.on_replica, self.inner = on_replica, inner

    def offer(self, batch: ItemBatch) -> Offer:
        def encode(indices: list[int]) -> Sequence[torch.Tensor]:
            with self.on_replica.replica.active(for_the_encoder=True):
                return batch.encode(indices)

        def samples(outputs: Sequence[torch.Tensor]) -> list[Sample]:
            return [(outputs[item], partial(stock, item)) for item in smallest.values()]

        def stock(item: int) -> torch.Tensor:
            return batch.encode([item])[0]

        self.on_replica.check(batch)
        offer = self.inner.offer(batch, encode)
        encoded = {rank: [item for item in shard if batch.costs[item]] for rank, shard in enumerate(offer.shards)}
        smallest = {rank: min(items, key=batch.costs.__getitem__) for rank, items in encoded.items() if items}
        return self.on_replica.wrap(offer, batch, set(smallest), samples)
