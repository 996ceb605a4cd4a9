"""How the results of `verify` are printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..tables import number, table
from .comparison import Row
from .judge import CRASHES, HANGS, NOT_SPLIT, RIGHT, Outcome

LOG_LINES = 40
JSON_KEYS = {"why_unsplit": "why_undivided"}  # the public names of Exercised's fields


def evidence(outcome: Outcome) -> str:
    """Return every process's stack after a hang, and the end of the log after another failure."""
    if outcome.verdict == HANGS:
        return outcome.log[outcome.log.find("--- stack of process") :]
    return "" if outcome.verdict in (RIGHT, NOT_SPLIT) else "\n".join(outcome.log.splitlines()[-LOG_LINES:])


def verify_text(rows: Sequence[Row], with_answers: bool) -> str:
    header = "case", "mode", "TP", "ran", "reference", "stock", "patched", "error", "weights/rank"
    cells = [
        (
            *(row.case, row.mode, row.tp, f"{row.level}, {row.device}", row.reference),
            *(row.stock.verdict, row.patched.verdict if row.holds else row.patched.verdict.upper()),
            *(number(row.patched.error, ".1e"), number(row.patched.weights_per_rank, ".0%")),
        )
        for row in rows
    ]
    lines = [table(header, cells), ""]
    lines += dict.fromkeys(f"{row.case}, stock: {row.stock.detail}" for row in rows if row.stock.detail)
    for row in rows:
        lines += [f"{row.case}, {row.mode}:", *(f"  {name}: {fact}" for name, fact in row.exercised.facts().items())]
        if with_answers:
            sides = {row.reference: row.expected, "stock": row.stock.answers, "patched": row.patched.answers}
            lines += [f"{side}: {text!r}" for side, texts in sides.items() for text in texts]
        if not row.holds:
            kind = NOT_SPLIT.upper() if row.patched.verdict == NOT_SPLIT else "REGRESSION"
            lines.append(f"\n{kind} in {row.case}, mode {row.mode}: {row.patched.detail}")
            lines += [evidence(row.patched)] if row.patched.verdict in (CRASHES, HANGS) else []
    return "\n".join(lines)


def verify_json(row: Row) -> dict[str, Any]:
    record = {**dataclasses.asdict(row), "holds": row.holds}
    record["exercised"] = {JSON_KEYS.get(name, name): value for name, value in record["exercised"].items()}
    for side in ("stock", "patched"):
        record[side]["log"] = evidence(getattr(row, side))
    return record
