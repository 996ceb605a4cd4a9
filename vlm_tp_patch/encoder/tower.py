"""A timm or Transformers tower that we have taken over: it turns each call into a batch for the executor."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..context import scoped
from ..distributed.group import Group
from ..distributed.sync import is_on_local_shard
from ..telemetry.events import TowerEvents
from ..telemetry.records import ONE_RANK, TENSOR_PARALLEL, UNSPLIT, TowerPlan
from .batch import TowerBatch
from .call import Call
from .executor import EncoderExecutor
from .local_runner import LocalRunner
from .options import Options
from .strategies.base import Strategy
from .strategies.baseline import EveryRank
from .strategies.data_parallel.tower import TowerDataParallel
from .strategies.sequence_parallel.strategy import SequenceParallel
from .strategies.sequence_parallel.validation import ValidationResult, validate_sequence_parallel
from .validate.batch_invariance import BatchInvariance, validate_batch_invariance

ATTRIBUTE = "_vlm_tp_tower"
_inside_a_tower: ContextVar[bool] = ContextVar("inside a tower's call", default=False)


def tower_of(model: nn.Module) -> Tower | None:
    return vars(model).get(ATTRIBUTE)


class Tower:
    data_parallel_class = TowerDataParallel

    def __init__(self, model: nn.Module, plan: TowerPlan, group: Group, events: TowerEvents, options: Options) -> None:
        self.model, self.plan, self.group = model, plan, group
        self.is_sharded = bool(plan.sharded_layers)
        self.is_replicated = plan.mode == "data" and group.world_size > 1
        self.has_sequence_parallelism = self.is_replicated and options.mode == "auto"
        self.needs_warm_up = options.in_engine  # until all ranks have made a call together
        self._has_agreed_on_graphs = False
        on_error = options.on_error if options.in_engine and not self.is_sharded else None
        self.executor = EncoderExecutor(group, events, on_error, self.is_sharded, is_timed=options.in_engine)
        self.local = LocalRunner(model, events, options, group.world_size)
        self.executor.state.validations.on_clear.append(self.local.forget_validation)
        self.data_parallel = self.data_parallel_class(self.executor.state, self.local, self._validate_data_parallel)
        self.strategies = self._make_strategies()

    def _make_strategies(self) -> list[Strategy[TowerBatch]]:
        state, local = self.executor.state, self.local
        if self.is_sharded:
            return [EveryRank(state, local, TENSOR_PARALLEL)]
        if not self.is_replicated:
            reason = ONE_RANK if self.group.world_size == 1 else "none of its layers could be split"
            return [EveryRank(state, local, UNSPLIT, reason)]
        if not self.has_sequence_parallelism:
            return [self.data_parallel, EveryRank(state, local, UNSPLIT)]
        sequence_parallel = SequenceParallel(state, local, self.data_parallel, self._validate_sequence_parallel)
        return [self.data_parallel, sequence_parallel, EveryRank(state, local, UNSPLIT)]

    @property
    def device(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))

    def run(self, call: Call, run_stock: Callable[[], Any]) -> Any:
        """Return the output of `call`. The tower's overridden methods lead here."""
        if not self.executor.is_enabled:
            return run_stock()
        if _inside_a_tower.get():  # one of the tower's methods calls another, or validation calls a clone's
            return call.run()
        batch = TowerBatch(self.model, call, self.device, run_stock, self.needs_warm_up)
        with scoped(_inside_a_tower, True):
            output = self._execute(batch)
        if not self._has_agreed_on_graphs and batch.device.type == "cuda" and not is_on_local_shard():
            self._has_agreed_on_graphs = True
            self.local.agree_on_graphs(self.group)
        self.needs_warm_up &= is_on_local_shard()  # a rank that was idle must not be the only one to warm up later
        return output

    def _execute(self, batch: TowerBatch) -> Any:
        return self.executor.execute(batch, self.strategies)

    def _validate_data_parallel(self, call: Call, num_items: int) -> BatchInvariance:
        return validate_batch_invariance(self.model, [self], call, num_items, self.group.world_size)

    def _validate_sequence_parallel(self, call: Call) -> ValidationResult:
        return validate_sequence_parallel(self.model, [self], call)
