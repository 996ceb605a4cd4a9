"""Reads what a server or an `LLM` says of itself: its stages' times, its KV cache, and the shim's shortcuts."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

VARIABLE = "VLM_TP_HARNESS_STAGES"  # the file that `standin/stage_times.py` writes
STAGES = ("decoding", "preparation", "queue", "prefill", "other")  # they add up to a request's time
ENCODER = "encoder"  # a part of prefill
ENGINE_STAGES = {"vllm:request_queue_time_seconds_sum": "queue", "vllm:request_prefill_time_seconds_sum": "prefill"}
SHIM_INFO, SHORTCUTS = "vlm_tp_patch_info", "vlm_tp_patch_shortcut_calls"


class Sample(NamedTuple):
    """What prometheus_client's samples have in common with vLLM's offline metrics."""

    name: str
    labels: Mapping[str, str]
    value: float


def in_engine(samples: Iterable[Sample]) -> dict[str, float]:
    """Return the seconds so far in each stage that vLLM times itself."""
    return _totals((ENGINE_STAGES[each.name], each.value) for each in samples if each.name in ENGINE_STAGES)


def in_file(path: Path, since: float) -> dict[str, float]:
    """Return the seconds in each stage that began after `since`. Images that are decoded at once count once."""
    spans = defaultdict(list)
    for stage, start, end in (line.split() for line in path.read_text().split("\n")[:-1]):
        if since <= float(start) <= time.monotonic():
            spans[stage].append((float(start), float(end)))
    return {stage: _covered(each) for stage, each in spans.items()}


def _covered(spans: list[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def shortcuts(samples: Sequence[Sample]) -> dict[str, float] | None:
    """Return the calls so far that took each shortcut, or None if the metrics show no shim."""
    if not any(each.name == SHIM_INFO for each in samples):
        return None
    counters = (each for each in samples if each.name.removesuffix("_total") == SHORTCUTS)
    return _totals((each.labels["shortcut"], each.value) for each in counters)


def taken_since(before: Mapping[str, float], samples: Sequence[Sample]) -> dict[str, int]:
    """Return the calls that have taken each shortcut since `shortcuts` gave `before`."""
    calls = {name: round(total - before.get(name, 0)) for name, total in (shortcuts(samples) or {}).items()}
    return {name: count for name, count in calls.items() if count}


def kv_cache_tokens(samples: Iterable[Sample]) -> int | None:
    """Return the size of the KV cache. Releases that do not state it in tokens state its blocks."""
    config = next((each.labels for each in samples if each.name == "vllm:cache_config_info"), {})
    for factors in ("kv_cache_size_tokens",), ("num_gpu_blocks", "block_size"):
        if all(config.get(name, "").isdecimal() for name in factors):
            return math.prod(int(config[name]) for name in factors)
    return None


def _totals(amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for name, amount in amounts:
        totals[name] = totals.get(name, 0) + amount
    return totals
