"""Turns the rounds into the command's JSON: each side's figures, and the ratios between sides with their spread."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from .rounds import Results
from .session import Figures
from .sides import PATCHED, STOCK
from .workloads import Workload

FASTER, SLOWER, NOISE, UNKNOWN = "faster", "slower", "noise", "unknown"
# Two servers with the same settings differ by up to about this much for as long as they run, which no round shows.
BETWEEN_SERVERS = 0.05
# Student's t for a two-sided 95% interval, by degrees of freedom. Between two entries the larger value is taken.
T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}
COMPARED = (
    *("first_token_ms", "engine_ms", "answer_ms", "images_per_s", "requests_per_s", "p99_ms"),
    *("stall_ms", "gap_ms", "gap_p99_ms"),
)


class Ratio(NamedTuple):
    """How many times faster one side is than another, and the 95% interval of that."""

    ratio: float
    low: float | None  # None after a single round
    high: float | None
    verdict: str


def ratio_of(speedups: Sequence[float]) -> Ratio:
    """Summarize the rounds' ratios by their geometric mean."""
    logs = list(map(math.log, speedups))
    mean = statistics.mean(logs)
    if len(logs) < 2:
        return Ratio(math.exp(mean), None, None, UNKNOWN)
    t = T_95[max(freedom for freedom in T_95 if freedom < len(logs))]
    spread = math.hypot(t * statistics.stdev(logs) / math.sqrt(len(logs)), math.log1p(BETWEEN_SERVERS))
    verdict = NOISE if abs(mean) <= spread else FASTER if mean > 0 else SLOWER
    return Ratio(math.exp(mean), math.exp(mean - spread), math.exp(mean + spread), verdict)


def rows(workloads: Sequence[Workload], tp: int | None, everyone: Sequence[Results]) -> list[dict[str, Any]]:
    """Return a row for each workload. It has each side's figures under the side's name, or None if there are none."""
    found = []
    for index, workload in enumerate(workloads):
        errors = {each.side.name: each.errors[index] for each in everyone if index in each.errors}
        measured = {
            each.side.name: each.rounds[index] for each in everyone if each.rounds.get(index) and not each.error
        }
        measured = {name: rounds for name, rounds in measured.items() if name not in errors}
        ratios = _ratios(measured)
        speedup = next((each["ratio"] for each in ratios if (each["side"], each["against"]) == (PATCHED, STOCK)), None)
        row = {
            "workload": workload.name,
            "title": workload.title,
            "image": workload.image,
            "tp": tp,
            "speedup": speedup,
        }
        sides = {each.side.name: _over_rounds(measured.get(each.side.name, [])) for each in everyone}
        found.append({**row, **sides, "ratios": ratios, "errors": errors})
    return found


def sides(tp: int | None, everyone: Sequence[Results]) -> list[dict[str, Any]]:
    return [
        {
            **{"name": each.side.name, "tp": tp, "settings": each.side.describe(), "left_out": each.side.notes},
            **{"start_up_s": each.start_up_s, "kv_cache_tokens": each.kv_cache_tokens, "error": each.error or None},
        }
        for each in everyone
    ]


def _ratios(measured: dict[str, list[Figures]]) -> list[dict[str, Any]]:
    """Compare each side with the first that has figures, and the patched one with each peer too."""
    names = list(measured)
    first = [name for name in names if name != PATCHED][:1]
    pairs = [(name, base) for base in first for name in names if name != base]
    pairs += [(PATCHED, name) for name in names if PATCHED in names and name not in (PATCHED, *first)]
    found = []
    for figure in COMPARED:
        for side, base in pairs:
            values: list[Any] = [
                (ours.get(figure), theirs.get(figure)) for ours, theirs in zip(measured[side], measured[base])
            ]
            if all(map(all, values)):
                speedups = [a / b if figure.endswith("_per_s") else b / a for a, b in values]
                found.append({"figure": figure, "side": side, "against": base, **ratio_of(speedups)._asdict()})
    return found


def _over_rounds(rounds: Sequence[Figures]) -> Figures | None:
    """Average one side's rounds: geometrically where a ratio is taken, so that it is the ratio of these figures."""
    if not rounds:
        return None
    figures: Figures = {}
    for name, last in rounds[-1].items():
        values: list[Any] = [each.get(name) for each in rounds]
        if name == "shortcuts":
            figures[name] = last
        elif name == "stages_ms":
            figures[name] = {stage: statistics.mean(each.get(stage, 0) for each in values) for stage in last}
        else:
            figures[name] = statistics.geometric_mean(values) if all(values) else None
    return {**figures, "rounds": list(rounds)}
