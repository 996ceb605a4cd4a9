"""The strategies that never refuse. One of them ends each list of strategies, and the others have to beat it."""

from __future__ import annotations

import math
from functools import partial

from ...distributed.sync import is_on_local_shard
from ...telemetry.records import STOCK, UNSPLIT
from ..batch import Batch, TowerBatch
from ..local_runner import LocalRunner
from .base import Offer, SharedState

MAX_LOAD = 0.8  # the busiest rank's part of a batch, above which data parallelism's messages may cost what it saves


class StockReplicated:
    """vLLM's own code, on a tower that every rank holds in full.

    It loses to a strategy whose busiest rank does less than `max_load` of the work, so that is what it bids.
    """

    consequence = ""

    def __init__(self, state: SharedState, max_load: float = MAX_LOAD) -> None:
        self.state, self.max_load = state, max_load

    def offer(self, batch: Batch) -> Offer:
        def estimate() -> float:
            return self.max_load * self.state.cost_models[batch.cost_key].unsplit(batch.sizes)

        return Offer(UNSPLIT, estimate, batch.run_stock, batch.num_items, is_stock=True)


class StockTensorParallel:
    """vLLM's own code, on a tower that vLLM has sharded."""

    consequence = ""

    def __init__(self, state: SharedState) -> None:
        self.state = state

    def offer(self, batch: Batch) -> Offer:
        def estimate() -> float:
            return self.state.cost_models[batch.cost_key].tensor_parallel(batch.sizes)

        return Offer(STOCK, estimate, batch.run_stock, batch.num_items, is_stock=True)


class EveryRank:
    """Every rank runs the full call, with our fused kernels and CUDA graphs.

    That is tensor parallelism if `tensor_parallel/` has sharded the tower's layers, and no split at all otherwise.
    """

    consequence = ""

    def __init__(self, state: SharedState, local: LocalRunner, split: str, reason: str = "") -> None:
        """`reason` says why no other strategy competes, if none does and `split` is no split."""
        self.state, self.local, self.split, self.reason = state, local, split, reason

    def offer(self, batch: TowerBatch) -> Offer:
        def estimate() -> float:
            """Several items are never better off on one rank, which would do all the work that they could spread."""
            return self.state.cost_models[batch.cost_key].unsplit(batch.sizes) if batch.num_items == 1 else math.inf

        self.local.prepare(batch.call, batch.is_warm_up)
        has_competitors = self.split == UNSPLIT and not self.reason and not is_on_local_shard()
        if has_competitors and batch.is_warm_up and batch.device.type == "cuda":
            self.local.run_eagerly(batch.call)  # any later call may fall back to this, so vLLM has to see its memory
        return Offer(self.split, estimate, partial(self.local.run, batch.call), batch.num_items, reason=self.reason)
