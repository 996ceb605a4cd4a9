"""Chooses how each call of a tower is divided. All ranks choose alike, and a trial backs every choice."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ...distributed.group import Group
from ...distributed.sync import Unsupported, run_on_all_ranks
from ...telemetry.events import TowerEvents
from ...telemetry.records import ITEMS, MIXED, NO_ITEM, NO_SINGLE_ITEM, NONE, ONE_ITEM, RUNS_WHOLE, TOKENS, TOO_SLOW
from .. import cost_model, rates
from ..call import Call
from ..inspect.items import Items, find_items, signature_of
from ..inspect.joins import OutputLayout
from ..options import Options
from ..validate.batch_invariance import Crashed, try_sharing
from .sequence_parallel.forward import BlockTrace, Untried
from .sequence_parallel.validation import ValidationResult, validate_sequence_parallel

T = TypeVar("T")
FEWEST_TRIED, MOST_TRIED = 3, 16  # items in a trial
# A trial costs a few calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_TRIALS, CALLS_FOR_A_TRIAL = 64, 200
MOST_CRASHES = 3  # of one trial, on different shapes
MOST_GRAPHED_DIVIDED = 3


class OutOfTrials(Unsupported):
    """For now: it is no answer to the question."""


class Question(NamedTuple):
    """What one trial answers."""

    form: Hashable
    circumstances: tuple[bool, ...]
    item_count: int
    unequal: bool


class Choice(NamedTuple):
    split: str
    reason: str = ""  # why it is NONE
    items: Items | None = None
    layout: OutputLayout | None = None
    question: Question | None = None
    recipe: BlockTrace | None = None  # if any call of this form may be divided
    divided: tuple[int, ...] = ()  # the items that are


class Chooser:
    """For a tower that every rank holds whole.

    An engine promises that an item's output does not depend on how many come with it, so one trial of items serves
    all counts. Elsewhere each count has its own, since a tower may treat eight images as the frames of a clip.
    """

    def __init__(self, model: nn.Module, group: Group, journal: TowerEvents, options: Options) -> None:
        self.model, self.group, self.journal, self.options = model, group, journal, options
        self.divides = options.mode == "auto"
        self.graphed_divided = min(options.graphed_items, group.world_size - 1, MOST_GRAPHED_DIVIDED)
        self._sharing: dict[Question, OutputLayout | str] = {}  # a text is the reason for a refusal
        self._dividing: dict[Question, ValidationResult | str] = {}
        self._crashed_on: dict[Question, set[torch.Size]] = {}  # the pixels' shapes, which may have been bad input
        self._to_widen: set[Question] = set()
        self.settings: dict[tuple[Question, torch.device], cost_model.Setting] = {}
        self._calls = self._trials = 0

    def choose(self, call: Call, tower: Any, warm_up: bool) -> Choice:
        """`warm_up`: run the trials even if this call needs none. The stand-in shares `tower` with the model."""
        self._calls += 1
        try:
            items = find_items(call)
        except Unsupported as reason:
            return self._whole(call, str(reason))
        if len(items) == 1 and not (warm_up or self.divides):
            return Choice(NONE, ONE_ITEM, items)
        if len(items) == 0:
            if items.table:
                return Choice(NONE, NO_ITEM, items)
            call = with_one_blank(call, items)
        count = FEWEST_TRIED if self.options.in_engine else min(max(len(items), FEWEST_TRIED), MOST_TRIED)
        question = Question(
            signature_of(call, items), tuple(circumstances(self.model).values()), count, items.are_unequal
        )
        layout = self._known(self._sharing, question, call) or self._try_sharing(question, call, tower)
        if isinstance(layout, str):
            is_due = len(items) != 1 or self.divides
            return self._whole(call, layout, items) if is_due else Choice(NONE, ONE_ITEM, items)
        if len(items) == 1:
            choice = Choice(NONE, ONE_ITEM, items, layout, question)
        else:
            choice = Choice(ITEMS, "", items, layout, question)
        if (
            self.divides
            and len(items)
            and (warm_up or not cost_model.spread_evenly(items.costs, self.group.world_size))
        ):
            return self._with_divided(choice, call, tower)
        return choice

    def reject(self, choice: Choice, reason: Unsupported) -> None:
        """A real call has shown what its trial did not. All ranks say so together."""
        assert choice.question is not None
        if not choice.divided:
            self._sharing[choice.question] = str(reason)
        elif isinstance(reason, Untried):
            self._to_widen.add(_for_any_count(choice.question))
        else:
            self._dividing[_for_any_count(choice.question)] = str(reason)

    def without_dividing(self, call: Call, choice: Choice, reason: str) -> Choice:
        """For this call alone."""
        self.journal.fell_back(f"{call.method} {NO_SINGLE_ITEM}", reason)
        return choice._replace(split=ITEMS if len(choice.items or ()) > 1 else NONE, reason=reason, divided=())

    def forget(self) -> None:
        self._sharing.clear()
        self._dividing.clear()
        self._crashed_on.clear()

    def _with_divided(self, choice: Choice, call: Call, tower: Any) -> Choice:
        items, question = choice.items, choice.question
        assert items is not None and question is not None
        question = _for_any_count(question)
        proof = self._known(self._dividing, question, call)
        if proof is None or question in self._to_widen:
            proof = self._try_dividing(question, call, tower)
        if isinstance(proof, str):
            return self.without_dividing(call, choice, proof)
        sizes, setting = cost_model.sizes_of(call, items), self._setting(question, call.pixels.device, items)
        divided = cost_model.to_divide(proof.profile, setting, sizes)
        split = choice.split if not divided else TOKENS if len(divided) == len(items) else MIXED
        reason = TOO_SLOW if split == NONE else ""
        may_pay = divided or cost_model.to_divide(proof.profile, setting, sizes[:1])
        return choice._replace(split=split, reason=reason, recipe=proof.trace if may_pay else None, divided=divided)

    def _setting(self, question: Question, device: torch.device, items: Items) -> cost_model.Setting:
        if (question, device) not in self.settings:
            dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
            known = (own.rates for (_, there), own in self.settings.items() if (there, own.dtype) == (device, dtype))
            measured = next(known, None) or rates.measure(self.group, device, dtype)
            has_graphs = device.type == "cuda" and len(items.rows) == 1
            graphed = has_graphs * self.options.graphed_items, has_graphs * self.graphed_divided
            self.settings[question, device] = cost_model.Setting(measured, self.group.world_size, dtype, *graphed)
        return self.settings[question, device]

    def _whole(self, call: Call, reason: str, items: Items | None = None) -> Choice:
        self.journal.fell_back(f"{call.method} {RUNS_WHOLE}", reason)
        return Choice(NONE, reason, items)

    def _try_sharing(self, question: Question, call: Call, tower: Any) -> OutputLayout | str:
        try:
            proof = self._on_all_ranks(
                lambda: try_sharing(
                    self.model, tower, call, find_items(call), question.item_count, self.group.world_size
                ),
                lambda own: own.layout.joins,
            )
        except Unsupported as reason:
            return self._refuse(self._sharing, question, call, reason)
        if proof.of_unequal_items:
            self._sharing[question._replace(unequal=True)] = proof.layout
        self._sharing[question] = proof.layout
        return proof.layout

    def _try_dividing(self, question: Question, call: Call, tower: Any) -> ValidationResult | str:
        earlier = self._dividing.get(question)
        self._to_widen.discard(question)
        try:
            proof = self._on_all_ranks(
                lambda: validate_sequence_parallel(self.model, tower, call, find_items(call)), lambda own: own
            )
        except Unsupported as reason:
            return self._refuse(self._dividing, question, call, reason)
        if isinstance(earlier, ValidationResult):
            signatures = earlier.trace.signatures | proof.trace.signatures
            if signatures == earlier.trace.signatures or earlier.trace[:2] != proof.trace[:2]:
                differ = Unsupported("its blocks' arguments differ from call to call")
                return self._refuse(self._dividing, question, call, differ)
            proof = proof._replace(trace=proof.trace._replace(signatures=signatures))
        self._dividing[question] = proof
        return proof

    def _on_all_ranks(self, trial: Callable[[], T], findings: Callable[[T], Hashable]) -> T:
        if self._trials >= FREE_TRIALS + self._calls // CALLS_FOR_A_TRIAL:
            raise OutOfTrials("it has needed too many trials: its options or its attributes keep changing")
        self._trials += 1
        proof, of_each_rank = run_on_all_ranks(self.group, trial, findings)
        if len(set(of_each_rank)) > 1:
            raise Unsupported("the ranks' trials gave different results")
        return proof

    def _refuse(self, answers: dict[Question, Any], question: Question, call: Call, reason: Unsupported) -> str:
        if isinstance(reason, Crashed):
            self._crashed_on.setdefault(question, set()).add(call.pixels.shape)
        if not isinstance(reason, OutOfTrials):
            answers[question] = str(reason)
        return str(reason)

    def _known(self, answers: dict[Question, Any], question: Question, call: Call) -> Any:
        """None if a trial is due."""
        answer, shapes = answers.get(question), self._crashed_on.get(question, ())
        if isinstance(answer, str) and 0 < len(shapes) < MOST_CRASHES and call.pixels.shape not in shapes:
            self._crashed_on[question].add(call.pixels.shape)
            return None
        return answer


def circumstances(model: nn.Module) -> dict[str, bool]:
    """What bears on a call besides its arguments."""
    return {"training mode": model.training, "autocast": torch._C._is_any_autocast_enabled()}


def _for_any_count(question: Question) -> Question:
    """Each block is tried on its own, and a call checks its blocks' arguments, so one trial of tokens serves all."""
    return question._replace(item_count=0, unequal=False)


def with_one_blank(call: Call, items: Items) -> Call:
    """In place of an empty batch."""
    empty = {name: call.arguments[name] for name in items.rows}
    return call.with_arguments({name: x.new_zeros(1, *x.shape[1:]) for name, x in empty.items()})
