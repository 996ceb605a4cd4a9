"""Runs a model as stock and as patched, and holds both against a reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Union

from ...hooks.registry import registry
from ...observe.records import TowerPlan
from .. import environment, model_level, process, runners
from ..cases import Case
from . import judge
from .judge import CRASHES, HANGS, RIGHT, WRONG, Outcome

STOCK = {"VLM_TP_PATCH": "0"}
ONE_BATCH = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # else timing decides which prompts share a step
Progress = Callable[[str], None]
Run = Union[process.Finished, process.RunFailed]


class CannotRun(Exception):
    """Nothing can be said about the shim, because the set-up or the reference failed."""


class NotApplicable(Exception):
    """Stock fails at TP=1 as well, in a way that no patch is about."""


class Runs(NamedTuple):
    """What a trial's runs gave, before any is judged."""

    reference: Any
    patched: dict[str, Run]  # by mode
    stock: Run
    stock_at_tp_1: Run | None  # only if it may explain why all the others crashed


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

    @property
    def reference_name(self) -> str:
        return "Hugging Face" if self.hf_job else "stock TP=1" if self.in_engine else "unsplit TP=1"

    def rows(self, progress: Progress) -> list[Row]:
        return self.judge(self.run(progress))

    def run(self, progress: Progress) -> Runs:
        # On some releases stock can't build MiniCPM-V 2.0 at all, so its reference keeps the other patches.
        plain = STOCK if self.in_engine else {"VLM_TP_PATCH": "1", "VLM_TP_PATCH_SKIP": self.name}
        progress(f"{self.name}: reference from {self.reference_name}")
        reference = self._call(self.hf_job or self.job(1), plain, self.timeout)
        if isinstance(reference, process.RunFailed):
            message = f"{self.name}: the reference ({self.reference_name}) failed: {cause(reference)}"
            raise CannotRun(message) from reference

        patched = {}
        for mode in self.modes if registry.settings.enabled else ():
            progress(f"{self.name}: patched, {mode} mode")
            patched[mode] = self._call(self.job(self.tp), {"VLM_TP_PATCH_MODE": mode}, self.timeout)

        progress(f"{self.name}: stock")
        # Stock is expected to hang on some releases, so wait no longer than the patched runs suggest.
        usual = max((r.seconds for r in patched.values() if isinstance(r, process.Finished)), default=self.timeout)
        stock = self._call(self.job(self.tp), STOCK, min(self.timeout, 4 * usual + 20))

        all_crashed = all(isinstance(run, process.RunFailed) and not run.hung for run in (stock, *patched.values()))
        stock_at_tp_1 = self._call(self.job(1), STOCK, self.timeout) if self.needs_stock and all_crashed else None
        return Runs(reference.value, patched, stock, stock_at_tp_1)

    def judge(self, runs: Runs) -> list[Row]:
        stock = self._outcome(runs.reference, runs.stock)
        patched = {mode: self._outcome(runs.reference, run) for mode, run in runs.patched.items()}
        for outcome in patched.values():
            if self.must_split and outcome.verdict == RIGHT and outcome.weights_per_rank is None:
                outcome.verdict, outcome.detail = WRONG, "the answers agree, but the tower was not split"
        subjects = patched or {"off": stock}
        if runs.stock_at_tp_1 is not None:
            alone = self._outcome(runs.reference, runs.stock_at_tp_1)
            if all(outcome.detail == alone.detail for outcome in subjects.values()):
                raise NotApplicable(f"stock fails on it at TP=1 too: {alone.detail}")

        level, device = "engine" if self.in_engine else "model", "GPU" if self.on_gpu else "CPU stand-in"
        expected = [answer.text for answer in runs.reference] if self.in_engine else []
        return [
            Row(self.name, mode, self.tp, level, device, self.reference_name, stock, outcome, expected, self.patches)
            for mode, outcome in subjects.items()
        ]

    def _call(self, job: tuple[Any, ...], env: Mapping[str, str], timeout: float) -> Run:
        try:
            return process.call(*job, env={**ONE_BATCH, **self.env, **env}, timeout=timeout, on_gpu=self.on_gpu)
        except process.RunFailed as failure:
            return failure

    def _outcome(self, reference: Any, run: Run) -> Outcome:
        if isinstance(run, process.RunFailed):
            return Outcome(HANGS if run.hung else CRASHES, detail=cause(run), log=run.log)
        if self.in_engine:
            in_float32 = judge.FLOAT32_ON_GPU if self.on_gpu else judge.FLOAT32_ON_CPU
            tolerance = judge.HALF_PRECISION if self.half_precision else in_float32
            outcome = judge.answers(reference, run.value, tolerance, self.tokens_only)
        else:
            outcome = judge.features(reference[0], run.value)
        return replace(outcome, weights_per_rank=_share_of_weights(run), seconds=run.seconds, log=run.log)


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


def _share_of_weights(run: process.Finished) -> float | None:
    plans = {record.name: record for record in run.records if isinstance(record, TowerPlan)}.values()
    whole = sum(plan.whole_bytes for plan in plans)
    return sum(plan.bytes_per_rank for plan in plans) / whole if whole else None
