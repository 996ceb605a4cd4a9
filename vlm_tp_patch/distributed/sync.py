"""Keeps the ranks in step: whatever can fail on one rank alone runs inside `run_on_all_ranks`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from .group import Group, OutOfStep, PeerLost

T = TypeVar("T")
_alone: ContextVar[bool] = ContextVar("alone", default=False)


class PeerError(RuntimeError):
    """Another rank failed while this one was waiting for it."""


class Unsupported(Exception):
    """Why a call has to run whole. Raised inside `run_on_all_ranks` on one rank, it comes out on all."""


class Outdated(Unsupported):
    """The model has changed since its trials."""


class _Report(NamedTuple):
    what: str
    step: str  # tells apart the steps of one `what`
    failure: str = ""
    refusal: Unsupported | None = None
    news: Any = None


def run_on_all_ranks(
    group: Group, step: Callable[[], T], tell: Callable[[T], Any] = lambda _: None, what: str = "the vision encoder"
) -> tuple[T, list[Any]]:
    """This rank's `step()`, and every rank's `tell(result)`. If it raises on any rank, it raises on all.

    The exchange is between the hosts, so on a GPU it overlaps the kernels that `step` has queued.
    """
    report = _Report(what, getattr(step, "__qualname__", ""))
    try:
        result = step()
        report = report._replace(news=tell(result))
    except Unsupported as refusal:
        report = report._replace(refusal=type(refusal)(*refusal.args))  # a copy, whose traceback holds no tensors
    except OutOfStep:
        raise
    except Exception as error:
        _exchange(group, report._replace(failure=cause(error)))
        raise
    reports = _exchange(group, report)
    for rank, theirs in enumerate(reports):
        if theirs.failure:
            raise PeerError(f"{what} failed on rank {rank}: {theirs.failure}")
    for theirs in reports:
        if theirs.refusal is not None:
            raise theirs.refusal
    return result, [theirs.news for theirs in reports]


def _exchange(group: Group, report: _Report) -> list[_Report]:
    """A rank that has failed on its way to an inner step reports that to an outer one, so the steps may differ."""
    reports = group.all_gather_object(report)
    if len({(own.what, own.step) for own in reports}) > 1:
        failures = [f"rank {rank} raised {own.failure}" for rank, own in enumerate(reports) if own.failure]
        places = [f"rank {rank} is at {own.step}" for rank, own in enumerate(reports)]
        raise OutOfStep(f"not every rank came to {report.what}: {'; '.join(failures or places)}")
    return reports


def all_gather_values(group: Group, value: T) -> list[T]:
    """Return every rank's `value`. Unlike a bare exchange, it notices a peer that has failed on its way here."""
    return run_on_all_ranks(group, lambda: value, lambda own: own)[1]


def run_or_fall_back(
    group: Group, ours: Callable[[], T], stock: Callable[[], T], on_error: Callable[[Exception], None]
) -> T:
    """Return `ours()`, which may contain vLLM's collectives. If it fails alike on all ranks, return `stock()`.

    `on_error` is told only once `stock` has worked, since otherwise the input is at fault. A failure on some ranks only
    can't be repaired: NCCL would pair the peers' pending all-reduces with those of the second try.
    """
    try:
        return ours()
    except Exception as error:
        if is_on_local_shard():  # `run_on_all_ranks` brings it to all ranks
            raise
        if isinstance(error, PeerLost) or not fails_alike(group, error):
            group.abort(error, peers_wait=True)
            raise PeerLost(f"rank {group.rank} can't fall back with its peers after {cause(error)}") from error
        failure = without_tensors(error)
    result = stock()
    on_error(failure)
    return result


def fails_alike(group: Group, error: Exception) -> bool:
    """Return whether every rank has raised `error` after the same collectives. Memory may run out at any layer."""
    if group.world_size == 1:
        return True
    is_out_of_memory = isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))
    return group.all_are_failing() and set(group.all_gather_object(None if is_out_of_memory else cause(error))) == {
        cause(error)
    }


def without_tensors(error: Exception) -> Exception:
    """Free what the frames of `error` hold, so that it can be kept while the work is done again."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


def run_at_startup(
    group: Group, step: Callable[[], T], tell: Callable[[T], Any] = lambda _: None, what: str = "start-up"
) -> tuple[T, list[Any]]:
    """`run_on_all_ranks`, with a time limit for a peer that never arrives."""
    return run_on_all_ranks(_WithTimeout(group), step, tell, what)


class _WithTimeout(Group):
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.world_size)
        self.group = group

    def all_gather_object(self, message: Any) -> list[Any]:
        self.group.barrier()
        return self.group.all_gather_object(message)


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
def on_local_shard() -> Iterator[None]:
    """Marks code that runs on this rank's share. No tower shares again inside it."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def is_on_local_shard() -> bool:
    return _alone.get()
