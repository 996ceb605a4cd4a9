"""All-gathers in the middle of a computation, where the ranks can't stop to ask whether each is well.

Before the first, they agree on a schedule: how many there are and how large. A rank that fails still sends what it
owes (see `_State`), as garbage, and reports its failure afterwards.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeVar

import torch

from .group import Group, OutOfStep, PeerLost
from .sync import Retry, Unsupported, all_gather_values, cause, run_on_all_ranks

T = TypeVar("T")
Schedule = tuple[int, ...]  # the bytes that a rank sends in each all-gather
_current: ContextVar[_ScheduledGathers] = ContextVar("scheduled all-gathers")


class _PeerFailed(Exception):
    """A peer failed before the first all-gather. It will report the reason itself."""


def run_scheduled(
    group: Group, device: torch.device, known: Schedule | None, compute: Callable[[], T]
) -> tuple[T, Schedule]:
    """Run `compute`, which calls `gather`. If it raises anything on one rank, raise Unsupported on all.

    `known` is the schedule that an earlier call of this shape returned, and saves the exchange of schedules. Either
    all ranks pass the same one, or all pass None.
    """
    gathers = _ScheduledGathers(group, device, known)

    def step() -> T | None:
        token = _current.set(gathers)
        try:
            result = compute()
            if gathers.state is _State.UNAGREED or gathers.num_sent < len(gathers.schedule):
                raise Unsupported("it sent less than in validation")
            return result
        except _PeerFailed:
            return None
        except OutOfStep:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that the rest needs
            gathers.release_peers()
            if isinstance(error, Unsupported):
                raise
            raise Unsupported(cause(error).splitlines()[0][:200], Retry.OTHER_INPUT) from None
        finally:
            _current.reset(token)

    result, _ = run_on_all_ranks(group, step)
    assert result is not None
    return result, gathers.schedule


def gather(schedule: Schedule, gathered: torch.Tensor, local: torch.Tensor) -> None:
    """Run the next all-gather of `schedule`, from `local` (rows, ...) into `gathered` (world_size * rows, ...)."""
    _current.get().gather(schedule, gathered, local)


class _State(Enum):
    """What a rank owes its peers if its computation ends now. They hang if it sends less than that, or more."""

    UNAGREED = auto()  # they will wait in the exchange of schedules: it owes that one message, and no all-gather
    AGREED = auto()  # they will run the schedule to its end: it owes every all-gather that is left
    CANCELLED = auto()  # the exchange gave no agreement, so no rank starts an all-gather: it owes nothing


class _ScheduledGathers:
    def __init__(self, group: Group, device: torch.device, known: Schedule | None) -> None:
        self.group, self.device, self.schedule = group, device, known or ()
        self.state = _State.UNAGREED if known is None else _State.AGREED
        self.num_sent = 0

    def gather(self, schedule: Schedule, gathered: torch.Tensor, local: torch.Tensor) -> None:
        if self.state is _State.UNAGREED:
            self._agree(schedule)
        if schedule != self.schedule:
            raise Unsupported("it sends other things than an earlier call of the same shape did", Retry.REVALIDATE)
        if schedule[self.num_sent : self.num_sent + 1] != (local.nbytes,):
            raise Unsupported("it sends other things than in validation")
        self._send(gathered.view(-1).view(torch.uint8), local.view(-1).view(torch.uint8))

    def release_peers(self) -> None:
        """Send what this rank owes after a failure. If that fails too, only ending the process frees the peers."""
        try:
            if self.state is _State.UNAGREED:
                all_gather_values(self.group, None)  # the peers raise _PeerFailed
            elif self.state is _State.AGREED:
                for size in self.schedule[self.num_sent :]:
                    scratch = torch.empty(self.group.world_size + 1, size, dtype=torch.uint8, device=self.device)
                    self._send(scratch[1:].view(-1), scratch[0])
        except OutOfStep:
            raise
        except Exception as error:
            raise PeerLost(f"rank {self.group.rank} failed, and could not free its peers: {cause(error)}") from error

    def _agree(self, schedule: Schedule) -> None:
        self.state = _State.CANCELLED  # if anything below raises
        schedules: list[Schedule | None] = all_gather_values(self.group, schedule)
        if None in schedules:
            raise _PeerFailed
        if len(set(schedules)) > 1:
            raise Unsupported("the ranks' blocks got inputs of different shapes")
        self.state, self.schedule = _State.AGREED, schedule

    def _send(self, gathered: torch.Tensor, local: torch.Tensor) -> None:
        self.group.all_gather_into(gathered, local)
        self.num_sent += 1
