"""Keeps the ranks in step: whatever can fail on one rank alone runs inside `together`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from .group import OutOfStep, Ranks

T = TypeVar("T")
_alone: ContextVar[bool] = ContextVar("alone", default=False)


class PeerError(RuntimeError):
    """Another rank failed while this one was waiting for it."""


class Indivisible(Exception):
    """Why a call has to run whole. Raised inside `together` on one rank, it comes out on all."""


class Outdated(Indivisible):
    """The model has changed since its trials."""


class _Report(NamedTuple):
    what: str
    failure: str = ""
    refusal: Indivisible | None = None
    news: Any = None


def together(
    ranks: Ranks, step: Callable[[], T], tell: Callable[[T], Any] = lambda _: None, what: str = "the vision encoder"
) -> tuple[T, list[Any]]:
    """This rank's `step()`, and every rank's `tell(result)`. If it raises on any rank, it raises on all.

    The exchange is between the hosts, so on a GPU it overlaps the kernels that `step` has queued.
    """
    try:
        result = step()
        report = _Report(what, news=tell(result))
    except Indivisible as refusal:
        report = _Report(what, refusal=type(refusal)(*refusal.args))  # a copy, whose traceback holds no tensors
    except OutOfStep:
        raise
    except Exception as error:
        ranks.exchange(_Report(what, failure=cause(error)))
        raise
    reports = ranks.exchange(report)
    for rank, theirs in enumerate(reports):
        if theirs.what != what:  # it failed on its way here, and reports that to an outer step
            raise OutOfStep(f"rank {rank} never came to {what}: {theirs.failure or 'it is at ' + theirs.what}")
    for rank, theirs in enumerate(reports):
        if theirs.failure:
            raise PeerError(f"{what} failed on rank {rank}: {theirs.failure}")
    for theirs in reports:
        if theirs.refusal is not None:
            raise theirs.refusal
    return result, [theirs.news for theirs in reports]


def at_start_up(
    ranks: Ranks, step: Callable[[], T], tell: Callable[[T], Any] = lambda _: None, what: str = "start-up"
) -> tuple[T, list[Any]]:
    """`together`, with a time limit for a peer that never arrives."""
    return together(_Punctual(ranks), step, tell, what)


class _Punctual(Ranks):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks.rank, ranks.size)
        self.ranks = ranks

    def exchange(self, message: Any) -> list[Any]:
        self.ranks.meet()
        return self.ranks.exchange(message)


def first_difference(facts: list[dict[str, Any]]) -> tuple[int, str] | None:
    """The first rank whose facts are not rank 0's, and the fact."""
    for rank, theirs in enumerate(facts):
        for name in {**facts[0], **theirs}:
            if theirs.get(name) != facts[0].get(name):
                return rank, name
    return None


def cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def working_alone() -> Iterator[None]:
    """Marks code that runs on this rank's share. No tower shares again inside it."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def is_alone() -> bool:
    return _alone.get()
