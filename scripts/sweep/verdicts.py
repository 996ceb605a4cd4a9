"""Puts one tower through its calls in one mode, and judges it "shared", "whole" or "wrong"."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .ranks import Ranks, Reply
from .subjects import Subject

MODES = ("data", "weights", "auto")
RANK_COUNTS = (2, 3)
IDLE = "an idle rank"
SHARED, WHOLE, WRONG = "shared", "whole", "wrong"
MOST_SHARE = 0.98  # of the unsplit work, up to which the busiest rank counts as relieved
REASON = re.compile(
    r"(?:(?:runs unsplit|runs without sequence parallelism), because (?P<call>.+?)"
    r"|left replicated: [^(]+ \((?P<layers>.+?)\))(?=; |$)"
)


@dataclass
class Outcome:
    """Of one tower in one mode."""

    problems: list[str] = field(default_factory=list)
    # The busiest rank's share of the unsplit work, by call and number of ranks. Only right answers have one.
    shares: dict[str, dict[str, float]] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    @property
    def shared_calls(self) -> list[str]:
        """Those that were divided on every number of ranks."""
        return [
            call
            for call, shares in self.shares.items()
            if len(shares) == len(RANK_COUNTS) and max(shares.values()) <= MOST_SHARE
        ]

    @property
    def verdict(self) -> str:
        return WRONG if self.problems else SHARED if self.shared_calls else WHOLE


def judge(subject: Subject, mode: str, groups: list[Ranks]) -> Outcome:
    """Goes on after a wrong answer, but not after a crash or a hang."""
    outcome = Outcome()
    for ranks in groups:
        for version in range(len(subject.models)):
            if not _split_and_call(subject, version, mode, ranks, outcome):
                ranks.close()
                return outcome
    return outcome


def _split_and_call(subject: Subject, version: int, mode: str, ranks: Ranks, outcome: Outcome) -> bool:
    """Adds to `outcome`, and returns whether the ranks are still in step."""
    if problem := _problem(ranks.ask("split", subject.name, version, mode)):
        outcome.problems.append(f"parallelize() on {ranks.size} ranks: {problem}")
        return False
    _, calls = subject.models[version]
    for number, call in enumerate(calls):
        if call.only_on_ranks not in (None, ranks.size):
            continue
        replies = ranks.ask("call", number)
        if call.may_refuse and all(reply.refused for reply in replies):
            outcome.refused = list(dict.fromkeys([*outcome.refused, call.name]))
        elif problem := _problem(replies):
            outcome.problems.append(f"{call.name} on {ranks.size} ranks: {problem}")
            if any(reply.raised for reply in replies):
                return False
        elif mode != "auto" or call.name == IDLE:  # the other calls are shared without dividing an item
            share = max(reply.work for reply in replies) / call.unsplit_work if call.unsplit_work else 1
            outcome.shares.setdefault(call.name, {})[str(ranks.size)] = round(share, 3)
    reasons = [found["call"] or found["layers"] for found in REASON.finditer(ranks.ask("notes")[0].notes)]
    outcome.reasons = list(dict.fromkeys(outcome.reasons + reasons))
    return True


def _problem(replies: list[Reply]) -> str | None:
    return " / ".join(dict.fromkeys(reply.problem for reply in replies if reply.problem)) or None
