"""Runs a model as stock and as patched, and compares both with a reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Union

from ... import settings
from ...patching.registry import registry
from .. import environment, model_level, process, runners
from ..cases import Case
from ..causes import REFUSAL, cause
from . import exercised, judge
from .exercised import Exercised
from .judge import CRASHES, HANGS, NOT_SPLIT, RIGHT, WRONG, Outcome

STOCK = {"VLM_TP_PATCH": "0"}
ONE_BATCH = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # else timing decides which prompts share a step
# How a kernel that the stand-in does not replace fails.
NEEDS_A_GPU = re.compile(r"_OpNamespace|_C::|no NVIDIA driver|No CUDA GPUs|active drivers|libcuda")
ASKED_TO_SKIP = f"named in {settings.SKIP}"
MAX_TOKENS = 8
Progress = Callable[[str], None]
Run = Union[process.Finished, process.RunFailed]


class CannotRun(Exception):
    """Nothing can be said about the shim, because the set-up or the reference failed."""


class NotApplicable(Exception):
    """Stock fails at TP=1 as well, in a way that no patch is about."""


class Runs(NamedTuple):
    """What a comparison's runs gave, before any is judged."""

    reference: Any
    patched: dict[str, Run]  # by mode
    stock: Run
    stock_at_tp_1: Run | None  # only if it may explain why all the others crashed
    exact: Any = None  # the reference in float32, for a pooling model in half precision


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
    exercised: Exercised = field(default_factory=Exercised)

    @property
    def holds(self) -> bool:
        return self.patched.verdict == RIGHT


@dataclass
class Comparison:
    """The runs of one model. `job` gives the function and arguments that run it at a TP size."""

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
    has_tower: bool = False  # one that the shim is known to split
    require_split: bool = False
    is_users: bool = False  # nothing says that the shim can make this model work
    images: int = 0
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    videos: int = 0
    audios: int = 0
    stock_modes: tuple[str, ...] = ()  # those in which the shim leaves its tower alone
    is_pooling: bool = False
    float32_job: tuple[Any, ...] | None = None  # gives `Runs.exact`

    @property
    def on_gpu(self) -> bool:
        return self.in_engine and environment.gpu_count() >= self.tp

    @property
    def must_split(self) -> bool:
        return self.has_tower and self.tp > 1 and set(self.patches).isdisjoint(registry.settings.skip)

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
        exact = self._in_float32(progress)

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
        return Runs(reference.value, patched, stock, stock_at_tp_1, exact)

    def _in_float32(self, progress: Progress) -> Any:
        """Return stock's outputs in float32, or None if they are not needed or the model can't run so."""
        if not self.float32_job:
            return None
        progress(f"{self.name}: reference in float32")
        run = self._call(self.float32_job, STOCK, self.timeout)
        if isinstance(run, process.RunFailed):  # it is quantized, or too large
            progress(f"{self.name}: a fixed tolerance applies, because float32 failed: {cause(run)}")
            return None
        return run.value

    def judge(self, runs: Runs) -> list[Row]:
        stock = self._outcome(runs, runs.stock)
        patched = {mode: self._outcome(runs, run) for mode, run in runs.patched.items()}
        subjects = patched or {"off": replace(stock)}
        self._excuse_crashes(runs, stock, list(subjects.values()))
        done = {mode: self._exercised(runs.patched.get(mode, runs.stock)) for mode in subjects}
        for mode, outcome in subjects.items():
            must_split = patched and self.must_split and mode not in self.stock_modes
            if must_split and outcome.verdict == RIGHT and outcome.weights_per_rank is None:
                outcome.verdict, outcome.detail = WRONG, "the answers agree, but the tower was not split"
            if self.require_split and outcome.verdict == RIGHT and done[mode].why_unsplit:
                outcome.verdict, outcome.detail = NOT_SPLIT, f"no call was split, because {done[mode].why_unsplit}"

        level, device = "engine" if self.in_engine else "model", "GPU" if self.on_gpu else "CPU stand-in"
        expected = [answer.text for answer in runs.exact or runs.reference] if self.in_engine else []
        setting = self.tp, level, device, self.reference_name + ", float32" * bool(runs.exact)
        return [
            Row(self.name, mode, *setting, stock, outcome, expected, self.patches, done[mode])
            for mode, outcome in subjects.items()
        ]

    def _excuse_crashes(self, runs: Runs, stock: Outcome, subjects: list[Outcome]) -> None:
        """Raise if the runs crashed for a reason that says nothing about the shim."""
        if runs.stock_at_tp_1 is None:
            return
        alone = self._outcome(runs, runs.stock_at_tp_1)
        if self.is_users and not self.on_gpu and all(NEEDS_A_GPU.search(each.detail) for each in subjects):
            raise CannotRun(f"{self.name}: it needs a kernel that the CPU stand-in lacks: {subjects[0].detail}")
        if _alike(alone, *subjects):
            reason = f"stock fails on it at TP=1 too: {alone.detail}"
            raise CannotRun(f"{self.name}: {reason}") if self.is_users else NotApplicable(reason)
        if self.is_users and all(REFUSAL.search(each.detail) for each in subjects):
            raise CannotRun(f"TP={self.tp} can't work: {subjects[0].detail.partition('Refusal: ')[2]}")
        if self.is_users and runs.patched and _alike(stock, *subjects):
            raise CannotRun(f"{self.name}: TP={self.tp} works neither as stock nor with the shim: {stock.detail}")

    def _exercised(self, run: Run) -> Exercised:
        obstacles = {
            f"{settings.SWITCH}=0": not registry.settings.enabled,
            "the run did not finish": isinstance(run, process.RunFailed),
            "no image was sent": not (self.images or self.videos or self.audios),
            "there is one rank": self.tp == 1,
        }
        why = next((text for text, holds in obstacles.items() if holds), "")
        skipped = dict.fromkeys(registry.settings.skip, ASKED_TO_SKIP)
        engine_args = {**self.engine_args, "tensor_parallel_size": self.tp}
        asked = Exercised(self.images, {}, why, skipped, engine_args, self.videos, self.audios)
        return exercised.read(getattr(run, "records", ()), asked, self.tp)

    def _call(self, job: tuple[Any, ...], env: Mapping[str, str], timeout: float) -> Run:
        try:
            return process.call(*job, env={**ONE_BATCH, **self.env, **env}, timeout=timeout, on_gpu=self.on_gpu)
        except process.RunFailed as failure:
            return failure

    def _outcome(self, runs: Runs, run: Run) -> Outcome:
        if isinstance(run, process.RunFailed):
            return Outcome(HANGS if run.hung else CRASHES, detail=cause(run), log=run.log)
        in_float32 = judge.FLOAT32_ON_GPU if self.on_gpu else judge.FLOAT32_ON_CPU
        tolerance = judge.HALF_PRECISION if self.half_precision else in_float32
        if self.is_pooling:
            outcome = judge.pooled(runs.reference, run.value, tolerance, runs.exact)
        elif self.in_engine:
            outcome = judge.answers(runs.reference, run.value, tolerance, self.tokens_only)
        else:
            outcome = judge.features(runs.reference[0], run.value)
        fraction = exercised.fraction_of_weights(run.records)
        return replace(outcome, weights_per_rank=fraction, seconds=run.seconds, log=run.log)


def _alike(*outcomes: Outcome) -> bool:
    """Return whether the outcomes have one cause. Sizes, addresses and Python's suggestions in its text may differ."""
    return len({re.sub(r"0x\w+|\d+|\. Did you mean: \S+", "", outcome.detail) for outcome in outcomes}) == 1


def comparison_of(
    case: Case,
    tp: int = 2,
    timeout: float = 180,
    modes: Sequence[str] = (),
    require_split: bool = False,
    max_tokens: int = MAX_TOKENS,
) -> Comparison:
    """Set up a built-in case. `modes` and `require_split` bear only on a case with a tower."""
    try:
        args, prompts = case.engine_args(), case.prompts()
    except process.RunFailed as failure:
        raise CannotRun(f"{case.name}: its checkpoint could not be made: {failure}") from failure

    def job(size: int) -> tuple[Any, ...]:
        if case.in_engine:
            return runners.generate, {**args, "tensor_parallel_size": size}, prompts, max_tokens
        return model_level.minicpm_features, args, size

    with_hf: tuple[Any, ...] = runners.generate_with_hf, args["model"], {}, prompts, max_tokens, args["max_model_len"]
    return Comparison(
        case.name,
        job,
        with_hf if case.reference == "Hugging Face" else None,
        tp,
        timeout,
        tuple(modes) if modes and case.has_tower else case.modes,
        case.env,
        in_engine=case.in_engine,
        tokens_only="method" in args.get("speculative_config", ()),  # V1's logprobs for drafted tokens are unreliable
        needs_stock=case.on_backend and not case.on_backport,
        patches=case.patches,
        has_tower=case.has_tower,
        require_split=require_split and case.has_tower,
        images=sum(len(prompt.images) for prompt in prompts) if case.in_engine else len(model_level.SLICES),
        engine_args=args,
        videos=sum(len(prompt.videos) for prompt in prompts),
        audios=sum(len(prompt.audios) for prompt in prompts),
        stock_modes=case.stock_modes,
    )
