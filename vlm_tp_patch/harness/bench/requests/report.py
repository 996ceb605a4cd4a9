"""How the results of `bench --requests` are printed."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from ...tables import number, table
from .session import MIN_FOR_P99
from .stages import STAGES
from .summary import NOISE, UNKNOWN

LABELS = {
    "first_token_ms": "first token, ms",
    "engine_ms": "in the engine, to first token, ms",
    "answer_ms": "whole answer, ms",
    "images_per_s": "images/s at once",
    "requests_per_s": "requests/s at once",
    "p99_ms": "99th percentile at once, ms",
    "stall_ms": "longest gap for an image, ms",
    "gap_ms": "median gap between tokens, ms",
    "gap_p99_ms": "99th percentile gap, ms",
}


def text(result: dict[str, Any]) -> str:
    where = f"{result['basis']} on the {result['device']}, {result['cores']} cores" if result["device"] else "measured"
    lines = [", ".join(filter(None, [result["model"], result["vllm"] and f"vLLM {result['vllm']}", where]))]
    for tp in dict.fromkeys(side["tp"] for side in result["sides"]):
        sides = [side for side in result["sides"] if side["tp"] == tp]
        lines += ["", *_servers(sides, tp, result["side_by_side"])]
        for row in (row for row in result["rows"] if row["tp"] == tp):
            lines += ["", *_workload(row, [side["name"] for side in sides if row[side["name"]]])]
    return "\n".join([*lines, "", *_method(result)])


def _servers(sides: Sequence[dict[str, Any]], tp: int | None, is_side_by_side: bool) -> Iterator[str]:
    starts = [side["start_up_s"] for side in sides]
    cells = [
        ("KV cache, tokens", *(number(side["kv_cache_tokens"], ",") for side in sides)),
        ("start-up, all at once, s" if is_side_by_side else "start-up, s", *(_mean(each[:1]) for each in starts)),
        ("  again, with compile caches", *(_mean(each[1:]) for each in starts)),
    ]
    yield table((f"TP={tp}{_label(sides[0])}" if tp else "", *(side["name"] for side in sides)), _filled(cells))
    for side in sides[2:] if tp else ():
        yield f"{side['name']}: {side['settings'] or 'as stock'}"
        yield from (f"  without {note}" for note in side["left_out"])
    yield from (f"{side['name']} did not start: {side['error']}" for side in sides if side["error"])


def _workload(row: dict[str, Any], names: Sequence[str]) -> Iterator[str]:
    sides, cells = [row[name] for name in names], []
    for figure, label in LABELS.items():
        cells.append((label, *(number(side.get(figure), ".1f") for side in sides)))
        ratios = {(each["against"], each["side"]): each for each in row["ratios"] if each["figure"] == figure}
        for base in dict.fromkeys(base for base, _ in ratios):
            cells.append((f"  against {base}", *(_ratio(ratios.get((base, name))) for name in names)))
        for stage in STAGES if figure == "first_token_ms" else ():
            cells.append((f"  {stage}", *(number(side.get("stages_ms", {}).get(stage), ".1f") for side in sides)))
            if stage == "prefill":
                cells.append(
                    (
                        "    of which encoder"
                        if any("prefill" in side.get("stages_ms", ()) for side in sides)
                        else "  encoder",
                        *(number(side.get("encoder_ms"), ".1f") for side in sides),
                    )
                )
    yield table((row["title"] + _label(row), *names), _filled(cells))
    for name, side in zip(names, sides):
        if "shortcuts" in side:
            taken = ", ".join(f"{shortcut} {calls}" for shortcut, calls in sorted(side["shortcuts"].items()))
            yield f"{name}'s shortcuts, in calls of the last round: {taken or 'none'}"
    yield from (f"{name} failed: {error}" for name, error in row["errors"].items())


def _label(side_or_row: dict[str, Any]) -> str:
    return ", projected" * (side_or_row["basis"] == "projected")


def _ratio(ratio: dict[str, Any] | None) -> str:
    if ratio is None:
        return ""
    spread = "spread unknown" if ratio["verdict"] == UNKNOWN else "{low:.2f}-{high:.2f}".format(**ratio)
    return f"{ratio['ratio']:.2f}x ({spread})" + " noise" * (ratio["verdict"] == NOISE)


def _mean(seconds: Sequence[float]) -> str:
    return f"{statistics.mean(seconds):.0f}" if seconds else "-"


def _filled(cells: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    return [row for row in cells if any(cell not in ("-", "") for cell in row[1:])]


def _method(result: dict[str, Any]) -> Iterator[str]:
    has_ratios = any(row.get("ratios") for row in result["rows"])
    if has_ratios and result["rounds"] == 1:
        yield "Above 1x is faster. One round shows no spread, so any ratio may be noise."
    elif has_ratios:
        yield f"Above 1x is faster. In brackets: the 95% interval from {result['rounds']} rounds; noise if it holds 1."
    yield "In a round, a time is the requests' median, and a stage is their mean."
    if result["basis"] == "projected":
        yield "projected: one real rank, plus published NCCL times for H100s with NVLink. All workers get the pixels."
    sides = [row[side["name"]] for row in result["rows"] for side in result["sides"] if row.get(side["name"])]
    if any(side.get(figure, 0) is None for side in sides for figure in ("p99_ms", "gap_p99_ms")):
        yield f"A 99th percentile is left out where a round has fewer than {MIN_FOR_P99} values."
