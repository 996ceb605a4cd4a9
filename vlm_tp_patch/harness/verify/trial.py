"""Runs a model as stock and as patched, and holds both against a reference."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...hooks.registry import registry
from .. import environment, model_level, process, runners
from ..answers import compare_logprobs, logprob_error
from ..cases import Case

RIGHT, WRONG, CRASHES, HANGS = "right", "wrong", "crashes", "hangs"
FEATURE_TOLERANCE = 1e-5
ONE_BATCH = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # else timing decides which prompts share a step
Progress = Callable[[str], None]


class CannotRun(Exception):
    """Nothing can be said about the shim, because the set-up or the reference failed."""


class NotApplicable(Exception):
    """Stock fails in a way that has nothing to do with TP, and that no patch is about."""


@dataclass
class Outcome:
    verdict: str
    error: float | None = None  # largest logprob difference, or relative L2 error of features
    detail: str = ""
    weights_per_rank: float | None = None  # share of the towers' bytes
    answers: list[str] = field(default_factory=list)
    seconds: float = 0.0
    log: str = ""


@dataclass
class Row:
    case: str
    mode: str
    tp: int
    level: str  # "engine" or "model"
    device: str
    reference: str
    stock: Outcome
    patched: Outcome
    expected: list[str] = field(default_factory=list)
    patches: tuple[str, ...] = ()  # those that a built-in case is about

    @property
    def holds(self) -> bool:
        return self.patched.verdict == RIGHT


@dataclass
class Trial:
    """One model. `job` gives the function and arguments that run it at a TP size."""

    name: str
    job: Callable[[int], tuple[Any, ...]]
    hf_job: tuple[Any, ...] | None  # None: the reference is stock at TP=1
    tp: int
    timeout: float
    modes: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    in_engine: bool = True
    half_precision: bool = False
    tokens_only: bool = False
    needs_stock: bool = False  # the shim only splits this model; serving it is stock's job
    patches: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.in_engine and environment.gpu_count() >= self.tp

    @property
    def must_split(self) -> bool:
        return len(self.modes) > 1 and self.tp > 1 and set(self.patches).isdisjoint(registry.settings.skip)

    def rows(self, progress: Progress) -> Iterator[Row]:
        source = "Hugging Face" if self.hf_job else "stock TP=1" if self.in_engine else "unsplit TP=1"
        # On some releases stock can't build MiniCPM-V 2.0 at all, so its reference keeps the other patches.
        plain = {"VLM_TP_PATCH": "0"} if self.in_engine else {"VLM_TP_PATCH": "1", "VLM_TP_PATCH_SKIP": self.name}
        progress(f"{self.name}: reference from {source}")
        try:
            reference = self._call(self.hf_job or self.job(1), plain, self.timeout).value
        except process.RunFailed as failure:
            raise CannotRun(f"{self.name}: the reference ({source}) failed: {cause(failure)}") from failure

        patched = {}
        for mode in self.modes if registry.settings.enabled else ():
            progress(f"{self.name}: patched, {mode} mode")
            patched[mode] = self._outcome(reference, {"VLM_TP_PATCH_MODE": mode}, self.timeout)
            if self.must_split and patched[mode].verdict == RIGHT and patched[mode].weights_per_rank is None:
                patched[mode].verdict, patched[mode].detail = WRONG, "the answers agree, but the tower was not split"
        progress(f"{self.name}: stock")
        # Stock is expected to hang on some releases, so wait no longer than the patched runs suggest.
        usual = max((run.seconds for run in patched.values() if run.verdict == RIGHT), default=self.timeout)
        stock = self._outcome(reference, {"VLM_TP_PATCH": "0"}, min(self.timeout, 4 * usual + 20))

        if self.needs_stock and all(run.verdict == CRASHES for run in (stock, *patched.values())):
            alone = self._outcome(reference, {"VLM_TP_PATCH": "0"}, self.timeout, tp=1)
            if all(run.detail == alone.detail for run in patched.values() or [stock]):
                raise NotApplicable(f"stock fails on it at TP=1 too: {alone.detail}")

        level, device = "engine" if self.in_engine else "model", "GPU" if self.on_gpu else "CPU stand-in"
        expected = [answer.text for answer in reference] if self.in_engine else []
        for mode, outcome in (patched or {"off": stock}).items():
            yield Row(self.name, mode, self.tp, level, device, source, stock, outcome, expected, self.patches)

    def _call(self, job: tuple[Any, ...], env: Mapping[str, str], timeout: float) -> process.Finished:
        return process.call(*job, env={**ONE_BATCH, **self.env, **env}, timeout=timeout, on_gpu=self.on_gpu)

    def _outcome(self, reference: Any, env: Mapping[str, str], timeout: float, tp: int = 0) -> Outcome:
        try:
            run = self._call(self.job(tp or self.tp), env, timeout)
        except process.RunFailed as failure:
            return Outcome(HANGS if failure.hung else CRASHES, detail=cause(failure), log=failure.log)
        outcome = Outcome(RIGHT, weights_per_rank=_share_of_weights(run.log), seconds=run.seconds, log=run.log)
        if not self.in_engine:
            size = float((reference[0] ** 2).sum()) ** 0.5
            outcome.error = max(float(((own - reference[0]) ** 2).sum()) ** 0.5 / size for own in run.value)
            if not outcome.error <= FEATURE_TOLERANCE:
                outcome.verdict, outcome.detail = WRONG, f"features differ by {outcome.error:.2g}"
            return outcome
        error, outcome.answers = logprob_error(reference, run.value), [answer.text for answer in run.value]
        outcome.error = error if math.isfinite(error) and not self.tokens_only else None
        # A GPU's float32 attention and convolutions round to TF32.
        tolerance, near_tie = (0.5, 0.26) if self.half_precision else (0.05, 0.02) if self.on_gpu else (1e-3, 0.0)
        try:
            compare_logprobs(reference, run.value, math.inf if self.tokens_only else tolerance, near_tie)
        except AssertionError as difference:
            outcome.verdict, outcome.detail = WRONG, str(difference)
        return outcome


def trial_of(case: Case, tp: int = 2, timeout: float = 180) -> Trial:
    try:
        args, prompts = case.engine_args(), case.prompts()
    except process.RunFailed as failure:
        raise CannotRun(f"{case.name}: its checkpoint could not be made: {failure}") from failure

    def job(size: int) -> tuple[Any, ...]:
        if case.in_engine:
            return runners.generate, {**args, "tensor_parallel_size": size}, prompts
        return model_level.minicpm_features, args, size

    with_hf: tuple[Any, ...] = runners.generate_with_hf, args["model"], {}, prompts
    return Trial(
        case.name,
        job,
        with_hf if case.reference == "Hugging Face" else None,
        tp,
        timeout,
        case.modes,
        case.env,
        in_engine=case.in_engine,
        tokens_only="method" in args.get("speculative_config", ()),  # V1's logprobs for drafted tokens are unreliable
        needs_stock=case.on_backend and not case.on_backport,
        patches=case.patches,
    )


def cause(failure: process.RunFailed) -> str:
    """vLLM's front end reports that a worker failed; why is in the worker's traceback, which comes first."""
    tracebacks = failure.log.partition("Traceback (most recent call last)")[2]
    first = re.search(r"\b\w*(?:Error|Exception|Mismatch)(?::.*)?$", tracebacks, re.MULTILINE)
    if failure.hung:
        return f"{failure}, after {first[0]}" if first else str(failure)
    return first[0] if first else str(failure)


def _share_of_weights(log: str) -> float | None:
    towers = {m[0]: m[1:] for m in re.findall(r"(\S+): \w+ mode on \d+ ranks?, ([\d.]+) of ([\d.]+) MB", log)}
    own, whole = (sum(float(sizes[i]) for sizes in towers.values()) for i in (0, 1))
    return own / whole if whole else None
