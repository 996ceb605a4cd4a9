"""Data parallelism for a tower that vLLM has sharded: each rank encodes its items with the tower's replica."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from ....distributed.sync import Retry, Unsupported, all_gather_values, cause, run_or_fall_back
from ....telemetry.records import FIRST_CALL
from ...batch import Batch
from ...cuda_graph.pause import paused
from ...replica import Replica
from ...validate import precision
from ..base import Offer, SharedState, not_applicable

# One item's features from the replica, and a function that computes them with vLLM's sharded tower.
Sample = tuple[torch.Tensor, Callable[[], torch.Tensor]]
Samples = Callable[[Any], list[Sample]]  # takes the output of the data-parallel call
# Which calls look for new weights after a mismatch. The others run as stock, without a checksum or a message.
FIRST_RECHECKS, RECHECK_EVERY = 4, 32


class OnReplica:
    """Surrounds a data-parallel offer with filling the replica, a staleness check, and a comparison with stock."""

    def __init__(self, state: SharedState, replica: Replica) -> None:
        self.state, self.replica = state, replica
        self.lacks_memory = "vLLM has not profiled the engine's memory"  # empty once it has been reserved
        self._calls_since_mismatch: int | None = None  # None unless the comparison with stock has failed

    def check(self, batch: Batch) -> None:
        """Raise Unsupported if the replica is of no use for `batch`. Call it before the inner strategy offers."""
        if self.lacks_memory and batch.device.type != "cpu":
            raise not_applicable(self.lacks_memory)
        if batch.cost_key not in self.state.cost_models.profiled:
            raise not_applicable(FIRST_CALL)
        if (calls := self._calls_since_mismatch) is not None:  # it may be down to dummy weights, soon to be replaced
            self._calls_since_mismatch = calls + 1
            if calls < FIRST_RECHECKS or calls % RECHECK_EVERY == 0:
                self._revalidate_if(self.replica.start_staleness_check()())

    def wrap(self, offer: Offer, batch: Batch, covered: set[int], samples: Samples) -> Offer:
        """Return `offer`, on a fresh replica. `samples` of its output vouch for the replicas of the `covered` ranks."""

        def estimate() -> float:
            return offer.estimate() + self.state.cost_models[batch.cost_key].replica_overhead()

        def run() -> Any:
            if not self.replica.is_filled:
                self._fill()
            is_stale = self.replica.start_staleness_check()  # it runs on the device, ahead of the encoder's kernels
            output = offer.run()
            self._revalidate_if(is_stale())
            self._compare_with_stock(offer.key, covered, partial(samples, output))
            return output

        return offer._replace(estimate=estimate, run=run)

    def _fill(self) -> None:
        has_other_weights = self.replica.fill()
        if any(all_gather_values(self.state.group, has_other_weights)):
            self.state.validations.clear()

    def _revalidate_if(self, is_stale: bool) -> None:
        """Discard the replica's contents and all validation results, if the weights have changed on any rank."""
        if any(all_gather_values(self.state.group, is_stale)):
            self.replica.is_filled, self._calls_since_mismatch = False, None
            raise Unsupported("its weights have changed", Retry.REVALIDATE)

    def _compare_with_stock(self, key: Hashable, covered: set[int], samples: Callable[[], list[Sample]]) -> None:
        """Raise Unsupported unless the samples have stock's result. Each rank's replica is checked once for each key.

        Stock encodes one item at a time, and again in float32. A rank's items are at most half of the largest call that
        vLLM has profiled, so their float32 activations fit in that call's memory.
        """
        group, errors = self.state.group, list[Exception]()
        checked = self.state.validations.setdefault(("replica", key), set[int]())
        if covered <= checked:
            return

        def matches(got: torch.Tensor, run_stock: Callable[[], torch.Tensor]) -> bool:
            stock = run_stock()
            exact = precision.in_float32(run_stock, self.replica.towers, stock)
            return precision.is_same_result(got, stock, exact)

        def compare() -> bool:
            with paused():
                verdicts = [matches(*sample) for sample in samples()]  # all of them, since stock all-reduces
            return all(verdicts)

        if not all(all_gather_values(group, run_or_fall_back(group, compare, lambda: False, errors.append))):
            self._calls_since_mismatch = 0
            if errors:
                raise Unsupported(f"comparing the replica with stock raised {cause(errors[0])}")
            raise Unsupported("the replica gave other features than stock's sharded tower")
        checked |= covered
