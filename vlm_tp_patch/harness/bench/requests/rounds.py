"""Runs the workloads on each side in rounds. The side that goes first changes, so that a drift hits all alike."""

from __future__ import annotations

import http.client
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ... import causes, serving
from . import best_flags, offline, request_file, server, stages
from .server import Deployment, DidNotStart, Server
from .session import Figures, Session
from .sides import Side
from .workloads import Workload

T = TypeVar("T")
WARM_UP = 8  # the `count` of the untimed run of each workload on a new server
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Schedule:
    workloads: Sequence[Workload]
    count: int
    rounds: int
    is_side_by_side: bool  # all servers stay up, in place of each being started for each round


@dataclass
class Results:
    """What has been found of one side at one TP size."""

    side: Side
    start_up_s: list[float] = field(default_factory=list)
    kv_cache_tokens: int | None = None
    error: str = ""  # why it did not start
    rounds: dict[int, list[Figures]] = field(default_factory=dict)  # by the workload's index
    errors: dict[int, str] = field(default_factory=dict)  # why a workload has no figures

    def is_due(self, index: int, round_number: int) -> bool:
        return index not in self.errors and len(self.rounds.get(index, ())) <= round_number


@dataclass
class _Contender:
    """A side whose server is up."""

    results: Results
    session: Session
    server: Server | None  # None if it is the user's
    warmed_up: set[int] = field(default_factory=set)
    is_down: bool = False


def on_own_servers(
    deployment: Deployment, sides: Sequence[Side], schedule: Schedule, progress: Progress
) -> list[Results]:
    if requests := [request for workload in schedule.workloads for request in workload.requests]:
        progress("checking the requests with vLLM's own schema")
        server.call(request_file.check_with_vllm, requests)
    everyone = [_with_best_flags(deployment, side, progress) for side in sides]
    served = [index for index, workload in enumerate(schedule.workloads) if workload.measure]
    if served and schedule.is_side_by_side:
        with ExitStack() as stack:
            contenders = _start(stack, deployment, [each for each in everyone if not each.error], progress)
            _take_turns(contenders, range(schedule.rounds), schedule, progress)
    for number in range(schedule.rounds):
        for results in _rotated(everyone, number):
            # A server that goes down in one workload is started again for the others.
            while not (schedule.is_side_by_side or results.error) and any(results.is_due(i, number) for i in served):
                with ExitStack() as stack:
                    _take_turns(_start(stack, deployment, [results], progress), [number], schedule, progress)
            if not results.error:
                _run_offline(deployment, results, number, schedule, progress)
    return everyone


def on_running_servers(
    sides: Sequence[Side], model: str | None, schedule: Schedule, progress: Progress
) -> list[Results]:
    contenders = []
    for side in sides:
        client = serving.Client(url=side.name, api_key=os.environ.get("VLLM_API_KEY", "").strip())
        try:
            session = Session(client, model, None, server.DEFAULT_METRICS_LAG)
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"{client.url} can't be reached: {error}") from None
        except serving.Refused as refusal:
            raise ValueError(f"{refusal}" + "; set VLLM_API_KEY" * (refusal.status == 401)) from None
        contenders.append(_Contender(Results(side, [], stages.kv_cache_tokens(session.samples())), session, None))
    _take_turns(contenders, range(schedule.rounds), schedule, progress)
    return [contender.results for contender in contenders]


def _with_best_flags(deployment: Deployment, side: Side, progress: Progress) -> Results:
    if not side.has_best_flags:
        return Results(side)
    progress("finding the best flags for this vLLM and this model")
    job = best_flags.applied_to, side, deployment.model, deployment.words, "OMP_NUM_THREADS" in os.environ
    try:
        return Results(server.call(*job, env=side.env))
    except ValueError as error:
        return Results(side, error=str(error))


def _start(stack: ExitStack, deployment: Deployment, everyone: list[Results], progress: Progress) -> list[_Contender]:
    """Start these sides' servers at once, and return those that have come up."""
    progress(f"TP={deployment.tp}: starting {', '.join(results.side.name for results in everyone)}")
    pool = ThreadPoolExecutor(len(everyone))
    stack.callback(pool.shutdown)  # after the servers have ended, or it would wait for them
    servers = [stack.enter_context(server.started(deployment, results.side)) for results in everyone]
    contenders = []
    for results, its_server, waiting in zip(everyone, servers, [pool.submit(each.session) for each in servers]):
        try:
            session, seconds = waiting.result()
        except DidNotStart as cause:
            results.error = str(cause)
            progress(f"TP={deployment.tp}: {results.side.name} did not start: {cause}")
            continue
        results.start_up_s.append(seconds)
        results.kv_cache_tokens = stages.kv_cache_tokens(session.samples())
        contenders.append(_Contender(results, session, its_server))
    return contenders


def _take_turns(contenders: list[_Contender], rounds: Sequence[int], schedule: Schedule, progress: Progress) -> None:
    for index, workload in enumerate(schedule.workloads):
        for number in rounds if workload.measure and contenders else ():
            progress(f"round {number + 1} of {schedule.rounds}: {workload.title}")
            for contender in _rotated(contenders, number):
                can_restart = contender.is_down and contender.server and not schedule.is_side_by_side
                if contender.results.is_due(index, number) and not can_restart:
                    _run(contender, index, schedule, counts_shortcuts=number == schedule.rounds - 1)


def _run(contender: _Contender, index: int, schedule: Schedule, counts_shortcuts: bool) -> None:
    """Run one round of a workload. A server that refuses it may still take the others."""
    session, results, measure = contender.session, contender.results, schedule.workloads[index].measure
    assert measure
    try:
        if index not in contender.warmed_up:
            contender.warmed_up.add(index)
            measure(session, min(schedule.count, WARM_UP))
        timed = partial(measure, session, schedule.count)
        results.rounds.setdefault(index, []).append(session.with_shortcuts(timed) if counts_shortcuts else timed())
    except (ValueError, OSError, http.client.HTTPException) as error:
        results.errors[index] = _cause(contender, error)


def _cause(contender: _Contender, error: Exception) -> str:
    """Return why a workload failed. Once an engine has died, the client sees only that."""
    with suppress(OSError, ValueError, http.client.HTTPException):
        try:
            contender.session.client.fetch("/health")
        except serving.Refused as refusal:
            if refusal.status >= 500:  # a gateway may have no /health
                raise
        return str(error)
    contender.is_down = True
    log = contender.server.running.log if contender.server else ""
    return f"the server is down: {(contender.server and contender.server.failure()) or causes.in_log(log) or error}"


def _run_offline(deployment: Deployment, results: Results, number: int, schedule: Schedule, progress: Progress) -> None:
    for index, workload in enumerate(schedule.workloads):
        if workload.measure or workload.picture is None or index in results.errors:
            continue
        progress(f"round {number + 1} of {schedule.rounds}: {workload.title}, {results.side.name}")
        try:
            figures = offline.measure(deployment, results.side, workload.picture, schedule.count)
        except DidNotStart as cause:
            if not results.start_up_s:
                results.error = str(cause)
                return
            results.errors[index] = str(cause)
            continue
        except ValueError as error:
            results.errors[index] = str(error)
            continue
        start_up, kv_cache = figures.pop("start_up_s"), figures.pop("kv_cache_tokens")
        if not any(each.measure for each in schedule.workloads):  # else they are the server's
            results.start_up_s.append(start_up)
            results.kv_cache_tokens = kv_cache
        results.rounds.setdefault(index, []).append(figures)


def _rotated(items: list[T], by: int) -> list[T]:
    return [*items[by % len(items) :], *items[: by % len(items)]]
