"""Compares what a run gave with the reference. Nothing is run here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..answers import Answer, Pooled, compare_logprobs, logprob_error

RIGHT, WRONG, CRASHES, HANGS = "right", "wrong", "crashes", "hangs"
NOT_SPLIT = "undivided"  # right, but --require-split asks for more
FEATURE_TOLERANCE = 1e-5
HALF_PRECISION_RATIO = 1.5  # the most that an error against float32 may be, as a multiple of stock's own
FEW_VALUES = 64  # the rounding error of a shorter output is mostly chance


class Tolerance(NamedTuple):
    logprobs: float
    near_tie: float  # two tokens that both sides rate this close may swap
    pooled: float  # relative L2 error


FLOAT32_ON_CPU = Tolerance(1e-3, 0.0, FEATURE_TOLERANCE)
FLOAT32_ON_GPU = Tolerance(0.05, 0.02, 1e-2)  # its attention and convolutions round to TF32
HALF_PRECISION = Tolerance(0.5, 0.26, 5e-2)  # the last only where the model can't run in float32


@dataclass
class Outcome:
    verdict: str
    error: float | None = None  # largest logprob difference, or relative L2 error of features or pooled outputs
    detail: str = ""
    weights_per_rank: float | None = None  # fraction of the towers' bytes
    answers: list[str] = field(default_factory=list)
    seconds: float = 0.0
    log: str = ""


def features(reference: Any, of_each_rank: Sequence[Any]) -> Outcome:
    errors = [_norm(actual - reference) / _norm(reference) for actual in of_each_rank]
    for error in errors:
        if not error <= FEATURE_TOLERANCE:  # as for NaN
            return Outcome(WRONG, error, f"features differ by {error:.2g}")
    return Outcome(RIGHT, max(errors))


def answers(reference: Sequence[Answer], actual: Sequence[Answer], tolerance: Tolerance, tokens_only: bool) -> Outcome:
    error = logprob_error(reference, actual)
    shown_error = error if math.isfinite(error) and not tokens_only else None
    spelled = {tuple(answer.token_ids): answer.text for answer in reference}  # vLLM decodes spaces in its actual way
    texts = [spelled.get(tuple(answer.token_ids), answer.text) for answer in actual]
    try:
        compare_logprobs(reference, actual, math.inf if tokens_only else tolerance.logprobs, tolerance.near_tie)
    except AssertionError as difference:
        return Outcome(WRONG, shown_error, str(difference), answers=texts)
    return Outcome(RIGHT, shown_error, answers=texts)


def pooled(
    reference: Sequence[Pooled], actual: Sequence[Pooled], tolerance: Tolerance, exact: Sequence[Pooled] | None = None
) -> Outcome:
    """Judge a pooling model's outputs by their relative L2 error, all taken together.

    `exact` is what the half-precision `reference` gives in float32. With it, the error is against `exact`, and the
    reference's own error sets the limit.
    """
    texts = [output.text for output in actual]
    wanted, got = ([f"{o.task} {list(o.values.shape)} in {o.dtype}" for o in side] for side in (reference, actual))
    if len(wanted) != len(got):
        return Outcome(WRONG, None, f"expected {len(wanted)} outputs, got {len(got)}", answers=texts)
    for number, (want, have) in enumerate(zip(wanted, got)):
        if want != have:
            return Outcome(WRONG, None, f"prompt {number}: expected {want}, got {have}", answers=texts)

    truth, limit, why = exact or reference, tolerance.pooled, ""
    if exact:
        own = _errors(exact, reference)
        # One score may round to its float32 value by luck, so the worst of them stands for stock's error.
        stocks = max(own) if exact[0].values.size < FEW_VALUES else _root_mean_square(own)
        limit = max(HALF_PRECISION_RATIO * stocks, FEATURE_TOLERANCE)
        why = f" ({HALF_PRECISION_RATIO} times stock's own at TP=1)"
    errors = _errors(truth, actual)
    error = _root_mean_square(errors)
    if math.isfinite(error) and error <= limit:
        return Outcome(RIGHT, error, answers=texts)
    worst = errors.index(max(errors))
    detail = (
        f"outputs differ by {error:.2g}, more than {limit:.2g}{why}; most for prompt {worst}\n"
        f"  expected: {truth[worst].text}\n  actual:   {texts[worst]}"
    )
    return Outcome(WRONG, error if math.isfinite(error) else None, detail, answers=texts)


def _errors(reference: Sequence[Pooled], actual: Sequence[Pooled]) -> list[float]:
    """Return each output's L2 error, relative to the reference's typical norm. NaN counts as infinite."""
    scale = _root_mean_square([_norm(output.values) for output in reference]) or 1.0
    errors = [_norm(got.values - want.values) / scale for want, got in zip(reference, actual)]
    return [math.inf if math.isnan(error) else error for error in errors]


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _norm(array: Any) -> float:
    return float((array**2).sum()) ** 0.5
