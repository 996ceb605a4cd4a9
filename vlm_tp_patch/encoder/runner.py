"""Runs the calls of a split tower: choose a split, run it, and record what was done."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..observe.journal import TowerJournal
from ..observe.records import ITEMS, NONE, WEIGHTS, TowerPlan
from .analysis.items import deal
from .analysis.randomness import RandomState
from .analysis.watch import Watch
from .call import Call
from .fast.graphs import Graphs
from .ranks import same_inputs
from .ranks.group import Ranks
from .ranks.protocol import Indivisible, is_alone
from .splits import items as items_split
from .splits.choice import Choice, Chooser, Outdated, with_one_blank

_inside: ContextVar[bool] = ContextVar("inside a tower", default=False)


class Runner:
    def __init__(
        self, model: nn.Module, plan: TowerPlan, ranks: Ranks, journal: TowerJournal, graphed: int, in_engine: bool
    ) -> None:
        self.model, self.ranks, self.journal, self.in_engine = model, ranks, journal, in_engine
        self.is_sharded = bool(plan.split_layers)
        self.shares_items = plan.mode == "data" and ranks.size > 1
        self.watch = Watch(model)
        self.graphs = Graphs(self.watch, journal, graphed, first_call_only=in_engine)
        self.chooser = Chooser(model, ranks, journal, any_count=in_engine)
        self.has_run = False
        self._trials_are_outdated = False  # on this rank; the others learn it in the next shared call
        self._contract_broken = False

    @property
    def device(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))

    @property
    def can_share(self) -> bool:
        """Whether items that came now could be shared out among the ranks."""
        return self.shares_items and not is_alone()

    def run(self, call: Call) -> Any:
        if _inside.get():  # one of the tower's methods calls another
            return call.run()
        token = _inside.set(True)
        try:
            with self._working():
                if not self.in_engine and self.ranks.size > 1:
                    same_inputs.check(self.ranks, call.method, call.arguments)
                return self._run(call)
        finally:
            _inside.reset(token)

    def share(self, costs: Sequence[int], encode: Callable[[list[int]], Any]) -> list[torch.Tensor] | None:
        """One tensor for each item, from the host's `encode(item numbers)`, which may run more than the tower.

        The caller vouches that the items are independent, and that `encode` works on copies of its input. On None,
        which all ranks get alike, it has to encode them all itself.
        """
        if not self.can_share or len(costs) < 2 or self._contract_broken:
            return None
        with self._working():
            try:
                outputs = items_split.share_by_contract(self.ranks, costs, encode, self.device)
            except Indivisible as reason:
                self._contract_broken = True
                self.journal.fell_back("the code around the tower runs whole", str(reason))
                return None
        self._record_shared("encoder", costs)
        return outputs

    def _run(self, call: Call) -> Any:
        if self.watch.is_blank:
            self.watch.note()
        choice = self._choose(call)
        self.graphs.prepare(call)  # on an idle rank too
        self.has_run = True
        for is_last_try in False, True:  # the second follows new trials of a model that has changed
            if choice.split == ITEMS:
                try:
                    return self._run_shared(call, choice)
                except Indivisible as reason:
                    self.chooser.reject(choice, reason)
                    if isinstance(reason, Outdated):
                        self._trials_are_outdated = False
                    choice = Choice(NONE, str(reason), choice.items) if is_last_try else self._choose(call)
        output = self._run_sharded(call) if self.is_sharded else self._compute(call)
        if not is_alone():
            count = len(choice.items or ())
            self.journal.ran(call.method, choice.split, count, count, choice.reason)
        return output

    def _choose(self, call: Call) -> Choice:
        if self.is_sharded:
            return Choice(WEIGHTS)
        if not self.can_share:
            return Choice(NONE, "it has one rank" if self.ranks.size == 1 else "none of its layers could be split")
        return self.chooser.choose(call, self, warm_up=self.in_engine and not self.has_run)

    def _run_shared(self, call: Call, choice: Choice) -> Any:
        items, joining = choice.items, choice.joining
        assert items is not None and joining is not None

        def compute(share: Call) -> Any:
            with self.watch.hooks_may_only_look():
                output = self._compute(share)
            if self._trials_are_outdated:
                raise Outdated("the model has changed since its trial")
            return output

        if len(items) == 0:
            return items_split.run_empty(with_one_blank(call, items), joining)
        output = items_split.share_call(self.ranks, call, items, joining, compute)
        self._record_shared(call.method, items.costs)
        return output

    def _record_shared(self, method: str, costs: Sequence[int]) -> None:
        self.journal.ran(method, ITEMS, len(costs), len(deal(costs, self.ranks.size)[self.ranks.rank]))

    def _run_sharded(self, call: Call) -> Any:
        """The ranks sum their parts of one computation, so any random numbers in it must be the same on all."""
        if self.in_engine:  # which seeds its ranks alike
            return self._compute(call)
        before = RandomState(self.device)
        output = self._compute(call)
        if before.has_moved():
            same_inputs.check(self.ranks, call.method, {"the seed of its random numbers": before.states})
        return output

    def _compute(self, call: Call) -> Any:
        """This rank's part. Looking for changes takes as long as a block, so a graph's first step is under way."""
        finish = self.graphs.start(call)
        if self.watch.has_changed():
            self._trials_are_outdated, finish = True, None
            self.graphs.drop()
            self.watch.note()
        if finish is not None:
            return finish()
        try:
            return call.run()
        finally:
            if self.watch.has_changed():  # what the tower sets itself, such as a cache, its trial has seen too
                self.watch.note()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """On the tower's device, whichever the caller has set. A failure frees the peers."""
        device = self.device
        try:
            with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                yield
        except Exception as error:
            if not is_alone():  # there, the protocol reports it
                self.ranks.abandon(error, peers_wait=self.is_sharded)
            raise
