"""Keeps one rank's failure from hanging its peers: whatever can fail on one rank runs inside `run_on_all_ranks`."""

from __future__ import annotations

import copy
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import torch

from ..context import scoped
from .group import Group, OutOfStep, PeerLost

T = TypeVar("T")
_on_local_shard: ContextVar[bool] = ContextVar("on this rank's shard of a batch", default=False)


class PeerError(RuntimeError):
    """Another rank failed while this one was waiting for it."""


class Retry(Enum):
    """When a refused strategy is worth another try."""

    NEVER = auto()  # the refusal holds for every batch of this kind, until the model changes
    NEXT_CALL = auto()  # it holds for this call only
    OTHER_INPUT = auto()  # something raised an error, for which this call's input may be to blame
    NOW = auto()  # the strategy has dealt with the cause
    REVALIDATE = auto()  # the model has changed: drop all validation results, and then retry now


class Unsupported(Exception):
    """The reason why a shortcut is not taken. Raised on one rank inside `run_on_all_ranks`, it is raised on all.

    A `quiet` refusal is routine, such as a batch of one item, and is not logged as a fallback.
    """

    def __init__(self, reason: str, retry: Retry = Retry.NEVER, quiet: bool = False) -> None:
        super().__init__(reason)
        self.retry, self.quiet = retry, quiet


class _Report(NamedTuple):
    """What a rank tells its peers after a step."""

    what: str
    step: str  # the function's name, which tells apart most steps of one `what`
    failure: str = ""
    refusal: Unsupported | None = None
    message: Any = None


def run_on_all_ranks(
    group: Group, step: Callable[[], T], message: Callable[[T], Any] = lambda _: None, what: str = "the vision encoder"
) -> tuple[T, list[Any]]:
    """Return this rank's `step()`, and every rank's `message(result)`. If `step` raises on any rank, raise on all.

    The ranks report over the CPU, so on a GPU that overlaps the kernels that `step` has queued.
    """
    report = _Report(what, getattr(step, "__qualname__", ""))
    try:
        result = step()
        report = report._replace(message=message(result))
    except Unsupported as refusal:
        report = report._replace(refusal=copy.copy(refusal))  # without the traceback, which holds tensors
    except OutOfStep:
        raise
    except Exception as error:
        _gather_reports(group, report._replace(failure=cause(error)))
        raise
    reports = _gather_reports(group, report)
    for rank, peer in enumerate(reports):
        if peer.failure:
            raise PeerError(f"{what} failed on rank {rank}: {peer.failure}")
    for peer in reports:
        if peer.refusal is not None:
            raise peer.refusal
    return result, [peer.message for peer in reports]


def _gather_reports(group: Group, report: _Report) -> list[_Report]:
    """All-gather the reports. A rank that failed on its way to an inner step reports to an outer one: OutOfStep."""
    reports = group.all_gather_object(report)
    if len({(peer.what, peer.step) for peer in reports}) > 1:
        failures = [f"rank {rank} raised {peer.failure}" for rank, peer in enumerate(reports) if peer.failure]
        places = [f"rank {rank} is at {peer.step}" for rank, peer in enumerate(reports)]
        raise OutOfStep(f"not every rank came to {report.what}: {'; '.join(failures or places)}")
    return reports


def run_at_startup(
    group: Group, step: Callable[[], T], message: Callable[[T], Any] = lambda _: None, what: str = "start-up"
) -> tuple[T, list[Any]]:
    """Like `run_on_all_ranks`, with a time limit for a peer that never arrives."""
    return run_on_all_ranks(_WithTimeout(group), step, message, what)


class _WithTimeout(Group):
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.world_size)
        self.group = group

    def all_gather_object(self, message: Any) -> list[Any]:
        self.group.barrier()
        return self.group.all_gather_object(message)


def all_gather_values(group: Group, value: T) -> list[T]:
    """Return every rank's `value`. Unlike `all_gather_object`, this notices a peer that has failed on its way here."""
    return run_on_all_ranks(group, lambda: value, lambda result: result)[1]


def run_or_fall_back(
    group: Group, patched: Callable[[], T], stock: Callable[[], T], on_error: Callable[[Exception], None]
) -> T:
    """Return `patched()`, which may contain vLLM's collectives. If it fails alike on all ranks, return `stock()`.

    `on_error` is called only once `stock` has worked, since otherwise the input is at fault. A failure on some ranks
    only can't be repaired: NCCL would pair the peers' pending all-reduces with those of the second try.
    """
    try:
        return patched()
    except Exception as error:
        if is_on_local_shard():  # the enclosing `run_on_all_ranks` reports it
            raise
        if isinstance(error, PeerLost) or not _fails_alike(group, error):
            group.abort(error, peers_wait=True)
            raise PeerLost(f"rank {group.rank} can't fall back with its peers after {cause(error)}") from error
        failure = without_tensors(error)
    result = stock()
    on_error(failure)
    return result


def _fails_alike(group: Group, error: Exception) -> bool:
    """Return whether every rank has raised `error` after the same collectives. Memory may run out at any layer."""
    if group.world_size == 1:
        return True
    text = re.sub(r"cuda:\d+|0x[0-9a-f]+", "", cause(error))  # each rank has a device and addresses of its own
    local = None if is_out_of_memory(error) else text
    return group.all_are_failing() and set(group.all_gather_object(local)) == {text}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def is_out_of_memory(error: Exception) -> bool:
    """Return whether this rank ran out of memory, in `error` or in one that led to it."""
    return any(isinstance(link, (MemoryError, torch.cuda.OutOfMemoryError)) for link in _chain(error))


def without_tensors(error: Exception) -> Exception:
    """Free what the frames of `error` hold, so that it can be kept while the work is done again."""
    for link in _chain(error):
        traceback.clear_frames(link.__traceback__)
    return error


def first_difference(facts: list[dict[str, Any]]) -> tuple[int, str] | None:
    """Return the first rank whose facts are not rank 0's, and the name of the fact."""
    for rank, peer in enumerate(facts):
        for name in {**facts[0], **peer}:
            if peer.get(name) != facts[0].get(name):
                return rank, name
    return None


def cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def on_local_shard(is_local: bool = True) -> AbstractContextManager[None]:
    """Mark code that runs on this rank's shard of a batch. Peers may be idle, so nothing inside may wait for them."""
    return scoped(_on_local_shard, is_local)


def is_on_local_shard() -> bool:
    return _on_local_shard.get()
