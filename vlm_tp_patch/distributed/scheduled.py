"""All-gathers in the middle of a computation, where the ranks can't stop to ask whether each is well.

They agree beforehand on how many there are and how large. A rank that fails still takes part in the rest, with
garbage, and reports its failure afterwards.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeVar

import torch

from .group import Group, OutOfStep, PeerLost
from .sync import Outdated, Unsupported, all_gather_values, cause, run_on_all_ranks

T = TypeVar("T")
Schedule = tuple[int, ...]  # the bytes that a rank sends in each all-gather
_current: ContextVar[_ScheduledGathers] = ContextVar("relay")


class Broke(Unsupported):
    """The computation raised an error on some rank, which it may not raise when it runs whole."""


class _PeerLeft(Exception):
    """Before the first all-gather. It will say why itself."""


def run_scheduled(
    group: Group, device: torch.device, known: Schedule | None, compute: Callable[[], T]
) -> tuple[T, Schedule]:
    """Runs `compute`, which calls `gather`. Raises Unsupported on all ranks if it raises anything on one.

    With a schedule that is `known` to all ranks, from an earlier call of this shape, the first message is saved.
    """
    relay = _ScheduledGathers(group, device, known)

    def step() -> T | None:
        token = _current.set(relay)
        try:
            result = compute()
            if relay.state is _State.UNAGREED or relay.done < len(relay.schedule):
                raise Unsupported("it sent less than its trial did")
            return result
        except _PeerLeft:
            return None
        except OutOfStep:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that the rest needs
            relay.run_out()
            raise error if isinstance(error, Unsupported) else Broke(cause(error).splitlines()[0][:200]) from None
        finally:
            _current.reset(token)

    result, _ = run_on_all_ranks(group, step)
    assert result is not None
    return result, relay.schedule


def gather(schedule: Schedule, rows: torch.Tensor, own: torch.Tensor) -> None:
    """The next all-gather of `schedule`, from `own` into `rows`."""
    _current.get().gather(schedule, rows, own)


class _State(Enum):
    """What a rank owes its peers if its computation ends now. They hang if it sends less than that, or more."""

    UNAGREED = auto()  # they will wait in the exchange of schedules: it owes that one message, and no all-gather
    AGREED = auto()  # they will run the schedule to its end: it owes every all-gather that is left
    CANCELLED = auto()  # the exchange gave no agreement, so no rank starts an all-gather: it owes nothing


class _ScheduledGathers:
    def __init__(self, group: Group, device: torch.device, known: Schedule | None) -> None:
        self.group, self.device, self.schedule = group, device, known or ()
        self.state = _State.UNAGREED if known is None else _State.AGREED
        self.done = 0

    def gather(self, schedule: Schedule, rows: torch.Tensor, own: torch.Tensor) -> None:
        if self.state is _State.UNAGREED:
            self._agree(schedule)
        if schedule != self.schedule:
            raise Outdated("it sends other things than an earlier call of the same shape did")
        if schedule[self.done : self.done + 1] != (own.nbytes,):
            raise Unsupported("it sends other things than its trial did")
        self._send(rows.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8))

    def run_out(self) -> None:
        try:
            if self.state is _State.UNAGREED:
                all_gather_values(self.group, None)
            elif self.state is _State.AGREED:
                for size in self.schedule[self.done :]:
                    room = torch.empty(self.group.world_size + 1, size, dtype=torch.uint8, device=self.device)
                    self._send(room[1:].view(-1), room[0])
        except OutOfStep:
            raise
        except Exception as error:
            raise PeerLost(f"rank {self.group.rank} failed, and could not free its peers: {cause(error)}") from error

    def _agree(self, schedule: Schedule) -> None:
        self.state = _State.CANCELLED  # if anything below raises
        schedules: list[Schedule | None] = all_gather_values(self.group, schedule)
        if None in schedules:
            raise _PeerLeft
        if len(set(schedules)) > 1:
            raise Unsupported("the ranks' blocks got inputs of different shapes")
        self.state, self.schedule = _State.AGREED, schedule

    def _send(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        self.group.all_gather_into(rows, own)
        self.done += 1
