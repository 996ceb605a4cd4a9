"""Runs a tower's call with its largest items sequence-parallel, and any others data-parallel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from ....distributed import scheduled
from ....distributed.sync import Retry, Unsupported, run_on_all_ranks
from ....telemetry.records import MIXED, NO_ITEM, NO_SEQUENCE_PARALLELISM, SEQUENCE_PARALLEL, TOO_SLOW
from ... import pytree
from ...batch import TowerBatch
from ...call import Call
from ...cost_model import CostModel
from ...inspect.items import assign_items
from ...inspect.joins import OutputLayout
from ...local_runner import LocalRunner
from ..base import Offer, SharedState, not_applicable, remember
from ..data_parallel import Shards
from ..data_parallel.tower import TowerDataParallel
from .forward import BlockTrace, sequence_parallel_call
from .validation import ValidationResult

MIN_IMBALANCE = 1.05  # the busiest rank's load over the mean, up to which data parallelism can't be beaten


class SequenceParallel:
    consequence = NO_SEQUENCE_PARALLELISM

    def __init__(
        self,
        state: SharedState,
        local: LocalRunner,
        data_parallel: TowerDataParallel,
        validate: Callable[[Call], ValidationResult],
    ) -> None:
        self.state, self.local, self.data_parallel, self._validate = state, local, data_parallel, validate
        self._schedules: dict[Hashable, scheduled.Schedule] = {}  # by the shape of the call
        self._too_narrow: dict[Hashable, BlockTrace] = {}  # traces that have met block arguments which they don't cover
        state.validations.on_clear.append(self._forget)

    def _forget(self) -> None:
        self._schedules.clear()
        self._too_narrow.clear()

    def offer(self, batch: TowerBatch) -> Offer:
        layout, group, costs = self._output_layout(batch), self.state.group, batch.items.costs
        busiest = max(sum(costs[item] for item in shard) for shard in assign_items(costs, group.world_size))
        if not batch.is_warm_up and busiest * group.world_size <= MIN_IMBALANCE * sum(costs):
            raise not_applicable(TOO_SLOW)
        key = "sequence parallel", batch.signature  # each block is validated by itself, so the items don't matter
        result = self._validated(key, batch)
        cost_model = self._cost_model(batch, result)
        seconds, chosen = cost_model.best_mix(batch.sizes)
        if _may_win(cost_model, batch):
            call = self._local_call(batch.call, result.trace)
            self.local.prepare(call, batch.is_warm_up, self.local.sequence_parallel_graphs)
        rest = [item for item in range(len(costs)) if item not in chosen]
        shards = assign_items([costs[item] for item in rest], group.world_size)
        local_items = len(chosen) + len(shards[group.rank])
        run = partial(self._run, key, batch, result.trace, layout, list(chosen), rest, shards)
        return Offer(MIXED if rest else SEQUENCE_PARALLEL, lambda: seconds, run, local_items, key)

    def _output_layout(self, batch: TowerBatch) -> OutputLayout:
        """Run data parallelism's validation, which also rules out random numbers, branches and changes in place."""
        try:
            if not len(batch.items):
                raise not_applicable(NO_ITEM)
            return self.data_parallel.validate(batch)
        except Unsupported as refusal:  # for any other number of items, data parallelism reports it
            raise Unsupported(str(refusal), Retry.NEXT_CALL, quiet=batch.num_items != 1) from None

    def _validated(self, key: Hashable, batch: TowerBatch) -> ValidationResult:
        """Return the validation's result, widened by the block arguments that earlier ones have covered."""

        def validate() -> ValidationResult:
            result, earlier = self._validate(batch.call), self._too_narrow.get(key)
            if earlier is None:
                return result
            trace = result.trace._replace(signatures=result.trace.signatures | earlier.signatures)
            if trace == earlier or trace._replace(signatures=earlier.signatures) != earlier:
                raise Unsupported("its blocks' arguments differ from call to call")
            return result._replace(trace=trace)

        return self.state.validations.validate(key, batch.call.pixels.shape, validate, lambda result: result)

    def _cost_model(self, batch: TowerBatch, result: ValidationResult) -> CostModel:
        cost_models, device = self.state.cost_models, batch.call.pixels.device
        if batch.cost_key not in cost_models.profiled:
            dtype = next((p.dtype for p in batch.model.parameters() if p.is_floating_point()), torch.float32)
            has_graphs = device.type == "cuda" and len(batch.items.rows) == 1
            graphed = self.local.max_graphed_items if has_graphs else (0, 0)
            cost_models.add(batch.cost_key, result.profile, device, dtype, graphed)
        return cost_models[batch.cost_key]

    def _local_call(self, call: Call, trace: BlockTrace) -> Call:
        return sequence_parallel_call(call, trace, self.state.group.rank, self.state.group.world_size)

    def _run(
        self,
        key: Hashable,
        batch: TowerBatch,
        trace: BlockTrace,
        layout: OutputLayout,
        chosen: list[int],
        rest: list[int],
        shards: Shards,
    ) -> Any:
        group, call = self.state.group, batch.call
        shape = batch.signature, call.pixels.shape, tuple(batch.items.extents), tuple(chosen)

        def run_local() -> Any:
            return self.local.run_sequence_parallel(self._local_call(batch.items.call_for(call, chosen), trace))

        try:
            output, schedule = scheduled.run_scheduled(group, call.pixels.device, self._schedules.get(shape), run_local)
        except Unsupported as refusal:
            self._schedules.clear()  # so that the next call finds out before it sends anything
            if refusal.retry is Retry.NOW:
                self._too_narrow[key] = self.state.validations.pop(key).trace
            raise
        remember(self._schedules, shape, schedule)
        if not rest:
            return output
        outputs = [output, self.data_parallel.run_items(batch, call, rest, shards, layout)]
        del output
        return run_on_all_ranks(group, lambda: _join(outputs, [chosen, rest], batch.items.costs, layout))[0]


def _may_win(cost_model: CostModel, batch: TowerBatch) -> bool:
    """Return whether sequence parallelism is faster for this batch, or for its first item alone."""
    sizes, first = batch.sizes, batch.sizes[:1]
    wins_now = len(sizes) > 1 and cost_model.best_mix(sizes)[0] < cost_model.data_parallel(sizes)
    return wins_now or cost_model.best_mix(first)[0] < cost_model.unsplit(first)


def _join(outputs: list[Any], items: list[list[int]], costs: list[int], layout: OutputLayout) -> Any:
    """Join the `outputs` for these groups of `items`. It empties the list, so that each tensor is freed early."""
    parts = list(map(pytree.flatten, outputs))
    outputs.clear()
    if any(part.outline != parts[0].outline or len(part.tensors) != len(layout.concats) for part in parts):
        raise Unsupported("the structure of its output depends on the batch")
    joined = [concat.join([part.tensors.pop(0) for part in parts], items, costs) for concat in layout.concats]
    return pytree.unflatten(parts[0].outline, joined, layout.classes)
