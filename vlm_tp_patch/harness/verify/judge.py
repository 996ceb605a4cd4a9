"""Compares what a run gave with the reference. Nothing is run here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..answers import Answer, compare_logprobs, logprob_error

RIGHT, WRONG, CRASHES, HANGS = "right", "wrong", "crashes", "hangs"
NOT_SPLIT = "undivided"  # right, but --require-split asks for more
FEATURE_TOLERANCE = 1e-5


class Tolerance(NamedTuple):
    logprobs: float
    near_tie: float  # two tokens that both sides rate this close may swap


FLOAT32_ON_CPU = Tolerance(1e-3, 0.0)
FLOAT32_ON_GPU = Tolerance(0.05, 0.02)  # its attention and convolutions round to TF32
HALF_PRECISION = Tolerance(0.5, 0.26)


@dataclass
class Outcome:
    verdict: str
    error: float | None = None  # largest logprob difference, or relative L2 error of features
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


def _norm(array: Any) -> float:
    return float((array**2).sum()) ** 0.5
