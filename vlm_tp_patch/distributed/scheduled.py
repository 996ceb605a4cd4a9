"""All-gathers in the middle of a computation, where the ranks can't stop to ask whether each is well.

They agree beforehand on how many there are and how large. A rank that fails still takes part in the rest, with
garbage, and reports its failure afterwards.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch

from .group import Group, OutOfStep, PeerLost
from .sync import Retry, Unsupported, all_gather_values, cause, run_on_all_ranks

T = TypeVar("T")
Schedule = tuple[int, ...]  # the bytes that a rank sends in each all-gather
_current: ContextVar[_ScheduledGathers] = ContextVar("relay")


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
            if relay.schedule is None or relay.done < len(relay.schedule):
                raise Unsupported("it sent less than its trial did")
            return result
        except _PeerLeft:
            return None
        except OutOfStep:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that the rest needs
            relay.run_out()
            raise (
                error
                if isinstance(error, Unsupported)
                else Unsupported(cause(error).splitlines()[0][:200], Retry.OTHER_INPUT)
            ) from None
        finally:
            _current.reset(token)

    result, _ = run_on_all_ranks(group, step)
    assert result is not None and relay.schedule is not None
    return result, relay.schedule


def gather(schedule: Schedule, rows: torch.Tensor, own: torch.Tensor) -> None:
    """The next all-gather of `schedule`, from `own` into `rows`."""
    _current.get().gather(schedule, rows, own)


class _ScheduledGathers:
    def __init__(self, group: Group, device: torch.device, known: Schedule | None) -> None:
        self.group, self.device, self.schedule = group, device, known
        self.done = 0

    def gather(self, schedule: Schedule, rows: torch.Tensor, own: torch.Tensor) -> None:
        if self.schedule is None:
            self._agree(schedule)
        if schedule != self.schedule:
            raise Unsupported("it sends other things than an earlier call of the same shape did", Retry.REVALIDATE)
        if schedule[self.done : self.done + 1] != (own.nbytes,):
            raise Unsupported("it sends other things than its trial did")
        self._send(rows.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8))

    def run_out(self) -> None:
        try:
            if self.schedule is None:
                all_gather_values(self.group, None)
            for size in (self.schedule or ())[self.done :]:
                room = torch.empty(self.group.world_size + 1, size, dtype=torch.uint8, device=self.device)
                self._send(room[1:].view(-1), room[0])
        except OutOfStep:
            raise
        except Exception as error:
            raise PeerLost(f"rank {self.group.rank} failed, and could not free its peers: {cause(error)}") from error

    def _agree(self, schedule: Schedule) -> None:
        self.schedule = ()  # nothing is owed, unless all agree
        schedules: list[Schedule | None] = all_gather_values(self.group, schedule)
        if None in schedules:
            raise _PeerLeft
        if len(set(schedules)) > 1:
            raise Unsupported("the ranks' blocks got inputs of different shapes")
        self.schedule = schedule

    def _send(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        self.group.all_gather_into(rows, own)
        self.done += 1
