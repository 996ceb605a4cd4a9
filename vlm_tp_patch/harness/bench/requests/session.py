"""Sends requests to one server, and times them."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from ... import serving
from . import stages
from .request_file import CHAT, EMBEDDINGS, Request

Figures = dict[str, Any]
POOLING = "/pooling"  # for models that classify or score
MIN_FOR_P99 = 100  # below it, the 99th percentile is just the slowest
PAUSE = 0.02  # seconds between requests in turn, in which the server finishes with the last


class Encoded(NamedTuple):
    """A request whose JSON has been written, which for a large image takes too long to do while timing."""

    path: str
    body: bytes
    is_streamed: bool
    place: str


class Timing(NamedTuple):
    """Moments on the monotonic clock."""

    sent: float
    first_token: float
    done: float


class Session:
    """`metrics_lag` is the time that the shim's counts take to reach /metrics. `model` is asked for if not given."""

    def __init__(self, client: serving.Client, model: str | None, stage_file: Path | None, metrics_lag: float) -> None:
        self.client, self.stage_file, self.metrics_lag = client, stage_file, metrics_lag
        listing, served = client.fetch("/v1/models"), {}
        with contextlib.suppress(ValueError, LookupError, TypeError):
            served = {card["id"]: card for card in json.loads(listing)["data"]}
        if not served:
            raise ValueError(f"{client.url}/v1/models does not list models as vLLM does")
        if model and model not in served:
            raise ValueError(f"{client.url} serves {', '.join(served)}, and not {model}")
        self.model = model or next(iter(served))
        self.max_model_len: int = served[self.model].get("max_model_len") or 2**31

    @cached_property
    def path(self) -> str:
        """The endpoint at which this model takes messages. Which are offered differs by release, so they are tried."""
        refusals = []
        for path in CHAT, EMBEDDINGS, POOLING:
            options = {"max_tokens": 1} if path == CHAT else {}
            try:
                self.client.fetch(path, serving.chat_body([serving.text_part("Hello")], model=self.model, **options))
                return path
            except serving.Refused as refusal:
                refusals.append(refusal)
        raise next((refusal for refusal in refusals if refusal.status != 404), refusals[0])

    def request(self, messages: list[dict[str, Any]], max_tokens: int = 1, **options: Any) -> Encoded:
        """Return a request for exactly `max_tokens` tokens, or for the output of a pooling model."""
        if self.path == CHAT:
            options.update(max_tokens=max_tokens, temperature=0, ignore_eos=True, stream=max_tokens > 1)
        return self.encode(Request(self.path, {"messages": messages, **options}))

    def encode(self, request: Request) -> Encoded:
        body = json.dumps({**request.body, "model": self.model}).encode()
        return Encoded(request.path, body, bool(request.body.get("stream")), request.place)

    def ask(self, request: Encoded) -> Timing:
        sent = time.monotonic()
        try:
            if request.is_streamed:
                first, *_ = self.tokens(request)
                return Timing(sent, first, time.monotonic())
            self.client.fetch(request.path, request.body)
        except ValueError as error:
            raise ValueError(f"{request.place}: {error}" if request.place else str(error)) from None
        return Timing(sent, *[time.monotonic()] * 2)

    def tokens(self, request: Encoded) -> Iterator[float]:
        """Yield the moment at which each chunk of a streamed answer arrives, but for one that has only the role."""
        with contextlib.closing(self.client.events(request.path, request.body)) as events:
            for number, chunk in enumerate(events):
                if number or not _is_only_the_role(chunk):
                    yield time.monotonic()

    def in_turn(self, requests: Sequence[Encoded]) -> Figures:
        """Send one request after another. Return the median times to first token, and the mean of each stage."""
        totals, start, timings = [stages.in_engine(self.samples())], time.monotonic(), []
        for request in requests:
            timings.append(self.ask(request))
            totals.append(stages.in_engine(self.samples()))
            time.sleep(PAUSE)
        seconds = {stage: total - totals[0].get(stage, 0) for stage, total in totals[-1].items()}
        seconds.update(stages.in_file(self.stage_file, start) if self.stage_file else {})
        means = {stage: 1000 * total / len(requests) for stage, total in seconds.items()}
        encoder = {"encoder_ms": means.pop(stages.ENCODER)} if stages.ENCODER in means else {}
        first = [1000 * (each.first_token - each.sent) for each in timings]
        means["other"] = statistics.mean(first) - sum(means.values())
        medians = {"first_token_ms": statistics.median(first), **_engine_ms(totals), **_answer_ms(timings)}
        return {**medians, "stages_ms": means, **encoder}

    def at_once(self, requests: Sequence[Encoded], concurrency: int) -> tuple[float, list[Timing], Figures]:
        """Keep `concurrency` requests in flight. Return the answers a second, their times, and the mean `engine_ms`."""
        before = stages.in_engine(self.samples())
        with ThreadPool(concurrency) as pool:  # its threads are daemons, so a stuck server does not hold up Ctrl-C
            start = time.monotonic()
            timings = list(pool.imap_unordered(self.ask, requests))
            rate = len(requests) / (time.monotonic() - start)
        return rate, timings, _engine_ms([before, stages.in_engine(self.samples())], len(requests))

    def samples(self) -> list[stages.Sample]:
        """Return the server's metrics, or none if a proxy hides them."""
        try:
            return self.client.metrics()
        except ValueError:
            return []

    def with_shortcuts(self, measure: Callable[[], Figures]) -> Figures:
        """Return the figures of `measure`, and if the server has the shim, the shortcuts that it took meanwhile."""
        if stages.shortcuts(self.samples()) is None:
            return measure()
        time.sleep(self.metrics_lag)
        before, figures = stages.shortcuts(self.samples()) or {}, measure()
        time.sleep(self.metrics_lag)
        return {**figures, "shortcuts": stages.taken_since(before, self.samples())}


def _is_only_the_role(chunk: bytes) -> bool:
    choice: dict[str, Any] = next(iter(json.loads(chunk).get("choices") or ()), {})
    return not (choice.get("finish_reason") or any(v for k, v in choice.get("delta", {}).items() if k != "role"))


def _engine_ms(totals: Sequence[dict[str, float]], requests_between: int = 1) -> Figures:
    """Return a request's time in the queue and in prefill, from successive readings of vLLM's timers."""
    sums = [sum(each.values()) for each in totals]
    seconds = statistics.median(after - before for before, after in zip(sums, sums[1:])) / requests_between
    return {"engine_ms": 1000 * seconds} if seconds > 0 else {}


def _answer_ms(timings: Sequence[Timing]) -> Figures:
    if all(each.done == each.first_token for each in timings):
        return {}
    return {"answer_ms": 1000 * statistics.median(each.done - each.sent for each in timings)}


def p99_ms(seconds: Sequence[float]) -> float | None:
    """Return the 99th percentile in ms, or None if there are too few values for one."""
    return 1000 * sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1] if len(seconds) >= MIN_FOR_P99 else None
