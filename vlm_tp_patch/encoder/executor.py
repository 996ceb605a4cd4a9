"""Chooses a strategy for each batch, runs it, falls back, and records what ran. Nothing else makes these decisions.

A batch takes this way, on all ranks alike:

1. Each strategy makes an `Offer` or raises `Unsupported`. The last strategy is the baseline, which never refuses.
2. The offer with the lowest estimate runs. It may still refuse, and then the others are asked again.
   Sequence parallelism turns its own errors into refusals, since data parallelism may still work.
3. After any other error on any rank, vLLM's own code runs the batch. If that works, the error was ours, and the
   executor switches itself off: for some calls if memory ran out, and else for good. If not, the input is at fault.
   An error inside stock's own all-reduces can't be recovered from; `distributed/` says what happens then.

Executors nest. When the baseline runs an encoder call, the towers inside offer their tiles as batches of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple

import torch

from ..context import scoped
from ..distributed.group import Group, OutOfStep, PeerLost
from ..distributed.sync import (
    Retry,
    Unsupported,
    all_gather_values,
    is_on_local_shard,
    is_out_of_memory,
    run_on_all_ranks,
    without_tensors,
)
from ..telemetry.events import TowerEvents
from ..telemetry.records import RUNS_AS_STOCK, STOCK, TOO_SLOW, summary_of
from . import timer
from .batch import Batch
from .overrides import Override, apply_overrides, remove_overrides
from .strategies.base import B, Offer, SharedState, Strategy
from .validate.cache import ValidationCache

MAX_RETRIES = 3  # of one batch, after its model has changed or a strategy has asked for another try
FIRST_PAUSE, MAX_PAUSE = 4, 1024  # calls that get only the baseline after memory ran out; it doubles each time
_recorded: ContextVar[list[str] | None] = ContextVar("the batches recorded inside the outermost call", default=None)


class _Choice(NamedTuple):
    offer: Offer
    reason: str  # why the baseline was chosen, if it was
    output: Any = None  # stock's code has not run yet: it may all-reduce, so it must not run inside `run_on_all_ranks`


class EncoderExecutor:
    """One for each tower that we split, and one for the native towers of a model.

    `on_error` is told when the executor switches itself off. Without it there is no stock to fall back on, and an error
    reaches the caller: outside an engine, and for a tower whose weights we have sharded.
    `has_all_reduces`: the baseline all-reduces, so after an error in it the peers can't be asked anything.
    """

    def __init__(
        self,
        group: Group,
        events: TowerEvents,
        on_error: Callable[[Exception], None] | None,
        has_all_reduces: bool = False,
        is_timed: bool = True,
    ) -> None:
        self.group, self.events, self.state = group, events, SharedState(group)
        self.on_error, self.has_all_reduces, self.is_timed = on_error, has_all_reduces, is_timed
        self.is_enabled = True
        self.overrides: list[Override] = []  # our fused forwards, without which the tower runs stock's code
        self.on_release: list[Callable[[], None]] = []  # each frees memory that a strategy holds between calls
        self._paused_calls, self._next_pause = 0, FIRST_PAUSE

    def execute(self, batch: B, strategies: Sequence[Strategy[B]]) -> Any:
        """Return the output of `batch`. Every rank calls it, with the same batch."""
        baseline = strategies[-1]
        if not self.is_enabled:
            return batch.run_stock()
        if is_on_local_shard():  # an enclosing batch is data-parallel, and the peers are busy with other items
            return baseline.offer(batch).run()
        with self._call_scope(batch):
            if batch.skip_reason:
                return self._finish(batch, _Choice(baseline.offer(batch), batch.skip_reason))
            try:
                choice = self._choose_and_run(batch, strategies)
            except Exception as error:
                if self.on_error is None or isinstance(error, PeerLost):
                    raise
                failure = without_tensors(error)
            else:
                return self._finish(batch, choice)
            return self._recover(batch, failure)

    def disable(self, error: Exception) -> None:
        """Run stock's code from now on, because ours has raised `error`. Every rank calls it."""
        self._set_enabled(False)
        self._release()
        if self.on_error:
            self.on_error(error)

    def _choose_and_run(self, batch: B, strategies: Sequence[Strategy[B]]) -> _Choice:
        """Run the best offer, unless it is stock's. If we can recover from an error, one rank's is raised on all."""
        selection = _Selection(batch, strategies, self.state.validations, self.events)
        if self._paused_calls:
            self._paused_calls -= 1
            selection.refusals.update(dict.fromkeys(selection.candidates, "a recent call ran out of memory"))
        return run_on_all_ranks(self.group, selection.run)[0] if self.on_error else selection.run()

    def _finish(self, batch: Batch, choice: _Choice) -> Any:
        """Run stock's code if that was chosen, and record the batch, unless a batch inside it has been recorded."""
        recorded, offer = _recorded.get(), choice.offer
        assert recorded is not None
        num_recorded = len(recorded)
        output = offer.run() if offer.is_stock else choice.output
        if len(recorded) == num_recorded:
            self.events.ran(batch.name, offer.split, batch.num_items, offer.local_items, choice.reason)
            recorded.append(batch.name)
        return output

    def _recover(self, batch: Batch, error: Exception) -> Any:
        """Run stock's code after `error` on some rank. Then pause, or switch off, unless the input is at fault."""
        reports = all_gather_values(self.group, summary_of(error) if is_out_of_memory(error) else "")
        out_of_memory = next(filter(None, reports), "")
        if out_of_memory:
            self._release()
        self._set_enabled(False)
        try:
            output = batch.run_stock() if self.has_all_reduces else run_on_all_ranks(self.group, batch.run_stock)[0]
        finally:
            self._set_enabled(True)
        self.events.ran(batch.name, STOCK, batch.num_items, batch.num_items, out_of_memory or summary_of(error))
        if out_of_memory:
            self._paused_calls, self._next_pause = self._next_pause, min(2 * self._next_pause, MAX_PAUSE)
            self.events.fell_back(f"for some calls, {batch.name} {RUNS_AS_STOCK}", f"it raised {out_of_memory}")
        else:
            self.disable(error)
        return output

    def _set_enabled(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        (apply_overrides if is_enabled else remove_overrides)(self.overrides)

    def _release(self) -> None:
        for release in self.on_release:
            release()

    @contextmanager
    def _call_scope(self, batch: Batch) -> Iterator[None]:
        """Run on the batch's device. The outermost call is timed, and frees the peers if an error leaves it."""
        is_outermost = _recorded.get() is None
        with torch.no_grad(), ExitStack() as stack:
            if batch.device.type == "cuda":
                stack.enter_context(torch.cuda.device(batch.device))
            if is_outermost:
                stack.enter_context(scoped(_recorded, []))
            if is_outermost and self.is_timed:
                stack.enter_context(timer.timing(batch.device))
            try:
                yield
            except Exception as error:
                if is_outermost:
                    self.group.abort(error, peers_wait=self.has_all_reduces or isinstance(error, OutOfStep))
                raise


class _Selection(Generic[B]):
    """Finds the best offer for one batch that does not refuse. A refusal always reaches all ranks."""

    def __init__(
        self, batch: B, strategies: Sequence[Strategy[B]], validations: ValidationCache, events: TowerEvents
    ) -> None:
        self.batch, self.validations, self.events = batch, validations, events
        *self.candidates, self.baseline = strategies
        self.refusals: dict[Strategy[B], str] = {}  # the candidates that are out, and why
        self._suspects: list[tuple[Offer, str]] = []  # offers that raised an error, for which the input may be to blame
        self._retries_left = MAX_RETRIES

    def run(self) -> _Choice:
        """Run the best offer, or the next best after a refusal. Stock's is only chosen, and not run."""
        self.validations.num_calls += 1
        while True:
            strategy, offer = self._best()
            run = (lambda: None) if offer.is_stock else offer.run
            try:
                output = run_on_all_ranks(self.validations.group, run)[0] if self._suspects else run()
                break
            except Unsupported as refusal:
                if strategy is self.baseline:
                    raise
                self._handle(refusal, strategy, offer)
        for suspect, reason in self._suspects:  # another offer has worked on all ranks, so the input was good
            self.validations.refuse(suspect.key, reason)
        if strategy is self.baseline and self.candidates:
            return _Choice(offer, self.refusals.get(self.candidates[-1], TOO_SLOW), output)
        return _Choice(offer, offer.reason, output)

    def _best(self) -> tuple[Strategy[B], Offer]:
        """Return the offer with the lowest estimate. The baseline wins a tie."""
        offers: dict[Strategy[B], Offer] = {}
        for strategy in self.candidates:
            while strategy not in offers and strategy not in self.refusals:
                try:
                    offers[strategy] = strategy.offer(self.batch)
                except Unsupported as refusal:
                    self._handle(refusal, strategy)
        baseline = self.baseline, self.baseline.offer(self.batch)
        return min(baseline, *offers.items(), key=lambda offer: offer[1].estimate()) if offers else baseline

    def _handle(self, refusal: Unsupported, strategy: Strategy[B], offer: Offer | None = None) -> None:
        """Act on a refusal by `strategy.offer`, or by the run of its `offer`."""
        if refusal.retry is Retry.REVALIDATE:
            self.validations.clear()
        if refusal.retry in (Retry.NOW, Retry.REVALIDATE) and self._retries_left:
            self._retries_left -= 1
            return
        self.refusals[strategy] = str(refusal)
        if offer and refusal.retry is Retry.NEVER:
            self.validations.refuse(offer.key, str(refusal))
        elif offer and refusal.retry is Retry.OTHER_INPUT:
            self._suspects.append((offer, str(refusal)))
        if not refusal.quiet:
            self.events.fell_back(f"{self.batch.name} {strategy.consequence}", str(refusal))
