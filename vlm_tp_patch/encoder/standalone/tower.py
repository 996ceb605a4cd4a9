"""The defences that a tower needs outside an engine, where the caller promises nothing about its inputs."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from ...telemetry.records import DATA_PARALLEL, NO_ITEM, RUNS_UNSPLIT
from .. import pytree
from ..batch import TowerBatch, call_modes
from ..strategies.base import Offer, Strategy, not_applicable
from ..strategies.data_parallel.tower import TowerDataParallel
from ..tower import Tower
from ..validate.batch_invariance import MIN_ITEMS
from ..validate.randomness import RandomState
from .same_inputs import check_same_inputs

MAX_VALIDATED_ITEMS = 16


class _DataParallelByCount(TowerDataParallel):
    def num_validated_items(self, batch: TowerBatch) -> int:
        """Validate each count of items by itself, since a tower may treat eight images as the frames of a clip."""
        return min(max(len(batch.items), MIN_ITEMS), MAX_VALIDATED_ITEMS)


class _EmptyBatch:
    """Most towers can't reshape an empty batch. So this runs one blank item, and cuts it out of the output."""

    consequence = RUNS_UNSPLIT

    def __init__(self, data_parallel: TowerDataParallel) -> None:
        self.data_parallel = data_parallel

    def offer(self, batch: TowerBatch) -> Offer:
        if len(batch.items) or batch.items.table:
            raise not_applicable(NO_ITEM)
        empty = {name: batch.call.arguments[name] for name in batch.items.rows}
        call = batch.call.with_arguments({name: x.new_zeros(1, *x.shape[1:]) for name, x in empty.items()})
        concats = self.data_parallel.validate(replace(batch, call=call)).concats

        def run() -> Any:
            structure, tensors, classes = pytree.flatten(call.run())
            emptied = [x if each.axis is None else x.narrow(each.axis, 0, 0) for x, each in zip(tensors, concats)]
            return pytree.unflatten(structure, emptied, classes)

        return Offer(DATA_PARALLEL, lambda: 0, run, 0)


class StandaloneTower(Tower):
    data_parallel_class = _DataParallelByCount

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Have a copy of the model validated anew: it may change before its guard has taken a snapshot."""
        vars(self).update(state)
        self.local.has_changed = True

    def _make_strategies(self) -> list[Strategy[TowerBatch]]:
        strategies = super()._make_strategies()
        return [_EmptyBatch(self.data_parallel), *strategies] if self.is_replicated else strategies

    def _execute(self, batch: TowerBatch) -> Any:
        if self.group.world_size == 1:
            return super()._execute(batch)
        with torch.cuda.device(batch.device) if batch.device.type == "cuda" else nullcontext():
            check_same_inputs(self.group, batch.name, {**batch.call.arguments, **call_modes(self.model)})
            random = RandomState(batch.device) if self.is_sharded else None
            output = super()._execute(batch)
            if random and random.has_moved():  # the ranks sum parts of one computation, so they need the same numbers
                check_same_inputs(self.group, batch.name, {"the seed of its random numbers": random.states})
            return output
