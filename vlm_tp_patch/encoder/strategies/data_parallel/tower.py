"""Data parallelism over the images, tiles or clips in a tower's call, once validation has shown them independent."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ....distributed.ragged import RaggedGather, RaggedLayout, TensorSpec
from ....distributed.sync import Unsupported, on_local_shard, run_on_all_ranks
from ....telemetry.records import NO_ITEM, ONE_ITEM, RUNS_AS_STOCK, RUNS_UNSPLIT
from ... import pytree
from ...batch import TowerBatch
from ...call import Call
from ...inspect.joins import OutputLayout
from ...local_runner import LocalRunner
from ...validate.batch_invariance import MIN_ITEMS, BatchInvariance
from ..base import Offer, SharedState, not_applicable, remember
from . import Shards, data_parallel_offer
from .on_replica import OnReplica, Sample

MAX_GATHER_BYTES = 2**28  # in one all-gather, unless one tensor is larger: every layer's output would double the peak
Validate = Callable[[Call, int], BatchInvariance]  # takes the number of items to validate with


class ShardOutput(NamedTuple):
    """What a rank tells its peers about its output, so that an idle rank needs no dummy input."""

    structure: bytes
    specs: list[TensorSpec]
    is_packed: bool  # already, in the layout of the last call of this shape


class TowerDataParallel:
    consequence = RUNS_UNSPLIT

    def __init__(self, state: SharedState, local: LocalRunner, validate: Validate) -> None:
        self.state, self.local, self._validate = state, local, validate
        self._last_sent: dict[Hashable, RaggedLayout | None] = {}  # by the shape of the call

    def offer(self, batch: TowerBatch, call: Call | None = None) -> Offer:
        """`call` runs this rank's items in place of `batch.call`."""
        if batch.is_warm_up and len(batch.items):
            self.validate(batch)
        if len(batch.items) < 2:
            raise not_applicable(ONE_ITEM if len(batch.items) else NO_ITEM)
        self.state.validations.check(self.key(batch), batch.call.pixels.shape)

        def run(shards: Shards) -> Any:
            return self.run_items(batch, call or batch.call, range(batch.num_items), shards, self.validate(batch))

        return data_parallel_offer(self.state, batch, run, self.key(batch))

    def num_validated_items(self, batch: TowerBatch) -> int:
        """In an engine an item's output does not depend on how many come with it, so one count serves all."""
        return MIN_ITEMS

    def key(self, batch: TowerBatch, are_unequal: bool = False) -> Hashable:
        return "data parallel", batch.signature, self.num_validated_items(batch), are_unequal or batch.items.are_unequal

    def validate(self, batch: TowerBatch) -> OutputLayout:
        """Return how to join the ranks' outputs. The first time, validate that the items are independent."""
        validations, count = self.state.validations, self.num_validated_items(batch)
        found = validations.validate(
            self.key(batch),
            batch.call.pixels.shape,
            lambda: self._validate(batch.call, count),
            lambda x: x.layout.concats,
        )
        if found.covers_unequal_items:
            validations.setdefault(self.key(batch, are_unequal=True), found)
        return found.layout

    def run_items(
        self, batch: TowerBatch, call: Call, chosen: Sequence[int], shards: Shards, layout: OutputLayout
    ) -> Any:
        """Return the output for the `chosen` items, which `shards` number from 0.

        Raises Unsupported on all ranks if its structure differs from that in validation.
        """
        group, device, costs = self.state.group, call.pixels.device, batch.items.only(chosen).costs
        local, busy = [chosen[n] for n in shards[group.rank]], [rank for rank, shard in enumerate(shards) if shard]
        shape = batch.signature, call.pixels.shape, tuple(batch.items.extents), tuple(chosen)
        expected = self._last_sent.get(shape)

        def encode_local() -> tuple[list[torch.Tensor], ShardOutput, RaggedGather | None]:
            output = pytree.Flattened(b"", [], layout.classes)
            if local:
                with on_local_shard():
                    output = pytree.flatten(self.local.run_shard(group, batch.items.call_for(call, local)))
                if len(output.tensors) != len(layout.concats) or output.classes != layout.classes:
                    raise Unsupported("the structure of its output differs from that in validation")
            specs, gather = list(map(TensorSpec.of, output.tensors)), None
            if expected is not None and expected.device == device and expected.specs[group.rank] == specs:
                gather = RaggedGather(group, expected, output.tensors)  # saves the message that allocating takes
            return output.tensors, ShardOutput(output.outline, specs, gather is not None), gather

        (tensors, _, packed), outputs = run_on_all_ranks(group, encode_local, lambda result: result[1])
        if len({(outputs[rank].structure, *(spec.dtype for spec in outputs[rank].specs)) for rank in busy}) > 1:
            raise Unsupported("the structure of its output depends on the batch")
        joiner = _Joiner(layout, outputs[busy[0]].structure, {rank: shards[rank] for rank in busy}, costs)
        if packed is not None and all(output.is_packed for output in outputs):
            return packed.run(joiner.add)
        del packed
        rounds = list(_gather_rounds([outputs[rank].specs for rank in busy], group.world_size))
        for some in rounds:
            sent = RaggedLayout([output.specs[some] for output in outputs], device)
            result = RaggedGather.allocate(group, sent, tensors[some]).run(joiner.add)
        remember(self._last_sent, shape, sent if len(rounds) == 1 else None)
        return result


class _Joiner:
    """Builds a call's output from the ranks' tensors, which may arrive in several all-gathers."""

    def __init__(self, layout: OutputLayout, structure: bytes, shards: dict[int, list[int]], costs: list[int]) -> None:
        self.layout, self.structure, self.shards, self.costs = layout, structure, shards, costs
        self.joined: list[torch.Tensor] = []

    def add(self, by_rank: list[list[torch.Tensor]]) -> Any:
        """Concatenate the next tensors of the output. Return the output once it is complete, and None before."""
        remaining = self.layout.concats[len(self.joined) :]
        for concat, *pieces in zip(remaining, *(by_rank[rank] for rank in self.shards)):
            self.joined.append(concat.join(pieces, list(self.shards.values()), self.costs))
        if len(self.joined) < len(self.layout.concats):
            return None
        return pytree.unflatten(self.structure, self.joined, self.layout.classes)


def _gather_rounds(specs: Sequence[Sequence[TensorSpec]], world_size: int) -> Iterator[slice]:
    """Yield the output's tensors for each all-gather. `specs` are by busy rank."""
    start, total = 0, 0
    for index, column in enumerate(zip(*specs)):
        gathered = world_size * max(spec.nbytes for spec in column)
        if index > start and total + gathered > MAX_GATHER_BYTES:
            yield slice(start, index)
            start, total = index, 0
        total += gathered
    yield slice(start, None)


class TowerOnReplica:
    """Runs `inner` on the replica. Each rank's first item is the sample that is compared with stock."""

    consequence = RUNS_AS_STOCK

    def __init__(self, on_replica: OnReplica, inner: TowerDataParallel) -> None:
        self.on_replica, self.inner = on_replica, inner

    def offer(self, batch: TowerBatch) -> Offer:
        replica, group = self.on_replica.replica, self.inner.state.group

        def forward(*args: Any, **kwargs: Any) -> Any:
            with replica.active(), group.forbid_collectives(), group.as_single_rank():
                return batch.call.function(*args, **kwargs)

        def samples(output: Any) -> list[Sample]:
            tensors, concats = pytree.flatten(output).tensors, self.inner.validate(batch).concats
            by_item = [x.chunk(batch.num_items, c.axis) for x, c in zip(tensors, concats) if c.axis is not None]
            return [(_flat(parts[item] for parts in by_item), partial(stock, item)) for item in first.values()]

        def stock(item: int) -> torch.Tensor:
            tensors = pytree.flatten(batch.items.call_for(batch.call, [item]).run()).tensors
            return _flat(x for x, concat in zip(tensors, self.inner.validate(batch).concats) if concat.axis is not None)

        self.on_replica.check(batch)
        offer = self.inner.offer(batch, batch.call._replace(function=forward))
        first = {rank: shard[0] for rank, shard in enumerate(offer.shards) if shard}
        return self.on_replica.wrap(offer, batch, set(first), samples)


def _flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
