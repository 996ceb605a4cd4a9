"""Prompts, answers, and what it means for two answers to agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

TOP = 5


@dataclass
class Prompt:
    """`text` holds the model's placeholder for each of `images`, which are PIL images or file paths.

    Only vLLM takes `videos`, each a file path or (frames, metadata), and `audios`, each (samples, sampling rate).
    """

    text: str
    images: Sequence[Any] = ()
    videos: Sequence[Any] = ()
    audios: Sequence[Any] = ()

    def media(self) -> dict[str, Sequence[Any]]:
        """Return the prompt's items, by vLLM's name for each modality."""
        everything = {"image": self.images, "video": self.videos, "audio": self.audios}
        return {modality: items for modality, items in everything.items() if items is not None and len(items)}


@dataclass
class Answer:
    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]]  # the likeliest tokens at each step


@dataclass
class Pooled:
    """What a pooling model gives for one prompt: an embedding, class probabilities or a score."""

    task: str  # vLLM's name for it
    dtype: str
    values: Any  # a numpy array; with a row for each token if the task is token-wise

    @property
    def text(self) -> str:
        first = ", ".join(f"{value:.6g}" for value in self.values.flat[:4])
        return f"{self.task} {list(self.values.shape)}: {first}" + ", ..." * (self.values.size > 4)


def compare_tokens(expected: Sequence[Answer], actual: Sequence[Answer], near_tie: float = 0.0) -> None:
    """Raise AssertionError at the first token that differs.

    It is no difference if both sides rate the two tokens within `near_tie` of each other. The rest of
    that answer is then not compared, since it continues another text.
    """
    if len(expected) != len(actual):
        raise AssertionError(f"expected {len(expected)} answers, got {len(actual)}")
    for number, (want, got) in enumerate(zip(expected, actual)):
        at = _common_prefix_length(want, got)
        if want.token_ids == got.token_ids:
            continue
        if at == min(len(want.token_ids), len(got.token_ids)):
            raise AssertionError(f"prompt {number}: expected {len(want.token_ids)} tokens, got {len(got.token_ids)}")
        a, b = want.token_ids[at], got.token_ids[at]
        tops = _top(want, at), _top(got, at)
        if not (near_tie and all(a in top and b in top and abs(top[a] - top[b]) <= near_tie for top in tops)):
            raise AssertionError(
                f"prompt {number}, token {at}: expected {a}, got {b}\n"
                f"  expected top logprobs: {_show(tops[0])}\n  actual top logprobs:   {_show(tops[1])}"
            )


def compare_logprobs(
    expected: Sequence[Answer], actual: Sequence[Answer], tolerance: float = 1e-3, near_tie: float = 0.0
) -> float:
    """Compare the tokens, then their logprobs. Returns the largest difference, or raises AssertionError."""
    compare_tokens(expected, actual, near_tie)
    error = logprob_error(expected, actual)
    if not error <= tolerance:
        raise AssertionError(f"the tokens agree, but logprobs differ by {error:.2g}, more than {tolerance:g}")
    return error


def logprob_error(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    differences = [
        abs(_top(want, at).get(token, math.nan) - _top(got, at).get(token, math.nan))
        for want, got in zip(expected, actual)
        for at, token in enumerate(want.token_ids[: _common_prefix_length(want, got)])
    ]
    return max((math.inf if math.isnan(d) else d for d in differences), default=0.0)


def _top(answer: Answer, at: int) -> dict[int, float]:
    return answer.logprobs[at] if at < len(answer.logprobs) else {}


def _common_prefix_length(a: Answer, b: Answer) -> int:
    pairs = list(zip(a.token_ids, b.token_ids))
    return next((at for at, (x, y) in enumerate(pairs) if x != y), len(pairs))


def _show(top: dict[int, float]) -> str:
    return ", ".join(f"{token}: {value:.4f}" for token, value in sorted(top.items(), key=lambda item: -item[1]))
