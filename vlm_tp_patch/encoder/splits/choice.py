"""Chooses how each call of a tower is divided. All ranks choose alike, and a trial backs every choice of items."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from ...observe.journal import TowerJournal
from ...observe.records import ITEMS, NONE
from ..analysis.item_trial import Proof, try_sharing
from ..analysis.items import Items, find_items, form_of
from ..analysis.joins import Joining
from ..call import Call
from ..ranks.group import Ranks
from ..ranks.protocol import Indivisible, together

FEWEST_TRIED, MOST_TRIED = 3, 16  # items in a trial
# A trial costs a few calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_TRIALS, CALLS_FOR_A_TRIAL = 64, 200


class Outdated(Indivisible):
    """The model has changed since its trials."""


class Question(NamedTuple):
    """What one trial answers."""

    form: Hashable
    training: bool
    item_count: int
    unequal: bool


class Choice(NamedTuple):
    split: str
    reason: str = ""  # why it is NONE
    items: Items | None = None
    joining: Joining | None = None
    question: Question | None = None


class Chooser:
    """For a tower that every rank holds whole.

    `any_count`: the host promises that an item's output does not depend on how many come with it, so one trial
    serves all counts. Otherwise each count has its own, since a tower may treat eight images as the frames of a clip.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, journal: TowerJournal, any_count: bool) -> None:
        self.model, self.ranks, self.journal, self.any_count = model, ranks, journal, any_count
        self._answers: dict[Question, Joining | str] = {}  # a text is the reason for a refusal
        self._calls = self._trials = 0

    def choose(self, call: Call, tower: Any, warm_up: bool) -> Choice:
        """`warm_up`: run the trial even if this call has a single item. The stand-in shares `tower` with the model."""
        self._calls += 1
        try:
            items = find_items(call)
        except Indivisible as reason:
            return self._whole(call, str(reason))
        if len(items) == 1 and not warm_up:
            return Choice(NONE, "it has one item", items)
        if len(items) == 0:
            if items.table:
                return Choice(NONE, "it has no item", items)
            call = with_one_blank(call, items)
        count = FEWEST_TRIED if self.any_count else min(max(len(items), FEWEST_TRIED), MOST_TRIED)
        question = Question(form_of(call, items), self.model.training, count, items.are_unequal)
        answer = self._answers.get(question) or self._ask(question, call, tower)
        if len(items) == 1:
            return Choice(NONE, "it has one item", items)
        if isinstance(answer, str):
            return self._whole(call, answer, items)
        return Choice(ITEMS, "", items, answer, question)

    def reject(self, choice: Choice, reason: Indivisible) -> None:
        """A real call has shown what its trial did not. All ranks say so together."""
        if isinstance(reason, Outdated):
            self._answers.clear()
        elif choice.question is not None:
            self._answers[choice.question] = str(reason)

    def _whole(self, call: Call, reason: str, items: Items | None = None) -> Choice:
        self.journal.fell_back(f"{call.method} runs whole", reason)
        return Choice(NONE, reason, items)

    def _ask(self, question: Question, call: Call, tower: Any) -> Joining | str:
        if self._trials >= FREE_TRIALS + self._calls // CALLS_FOR_A_TRIAL:
            return "it has needed too many trials: its options or its attributes keep changing"
        self._trials += 1

        def trial() -> Proof:
            return try_sharing(self.model, tower, call, find_items(call), question.item_count, self.ranks.size)

        try:
            proof, joins = together(self.ranks, trial, lambda own: own.joining.joins)
            if len(set(joins)) > 1:
                raise Indivisible("the ranks' trials gave different results")
        except Indivisible as reason:
            self._answers[question] = str(reason)
            return str(reason)
        if proof.of_unequal_items:
            self._answers[question._replace(unequal=True)] = proof.joining
        self._answers[question] = proof.joining
        return proof.joining


def with_one_blank(call: Call, items: Items) -> Call:
    """In place of an empty batch."""
    empty = {name: call.arguments[name] for name in items.rows}
    return call.with_arguments({name: x.new_zeros(1, *x.shape[1:]) for name, x in empty.items()})
