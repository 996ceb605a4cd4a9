"""How the results of `verify` are printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..tables import number, table
from .comparison import ASKED_TO_SKIP, Row
from .judge import CRASHES, HANGS, NOT_SPLIT, RIGHT, Outcome

LOG_LINES = 40
JSON_KEYS = {"why_unsplit": "why_undivided"}  # the public names of Exercised's fields


def evidence(outcome: Outcome) -> str:
    """Return every process's stack after a hang, and the end of the log after another failure."""
    if outcome.verdict == HANGS:
        return outcome.log[outcome.log.find("--- stack of process") :]
    return "" if outcome.verdict in (RIGHT, NOT_SPLIT) else "\n".join(outcome.log.splitlines()[-LOG_LINES:])


def verify_text(rows: Sequence[Row], users_model: bool = False, verbose: bool = False) -> str:
    """Return the table and the failures. `verbose` adds what each run exercised, and a user's model's answers."""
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
    for case, detail in {row.case: row.stock.detail for row in rows if row.stock.detail}.items():
        lines.append(f"{case}, stock: {detail if verbose else detail.splitlines()[0]}")
    for row in rows:
        lines += _exercised(row, users_model) if verbose else _caveats(row, users_model)
        if not row.holds:
            kind = NOT_SPLIT.upper() if row.patched.verdict == NOT_SPLIT else "REGRESSION"
            lines.append(f"\n{kind} in {row.case}, mode {row.mode}: {row.patched.detail}")
            lines += [evidence(row.patched)] if row.patched.verdict in (CRASHES, HANGS) else []
    return "\n".join(lines)


def _exercised(row: Row, with_answers: bool) -> list[str]:
    lines = [f"{row.case}, {row.mode}:", *(f"  {name}: {fact}" for name, fact in row.exercised.facts().items())]
    sides = {row.reference: row.expected, "stock": row.stock.answers, "patched": row.patched.answers}
    return lines + [f"{side}: {text!r}" for side, texts in sides.items() for text in texts if with_answers]


def _caveats(row: Row, users_model: bool) -> list[str]:
    """Return what makes a row that holds say less than it seems to."""
    notes = [
        f"{name} was skipped ({why})" for name, why in row.exercised.skipped_patches.items() if why != ASKED_TO_SKIP
    ]
    if users_model and row.holds and row.exercised.why_unsplit:
        notes.append(f"No call was split, because {row.exercised.why_unsplit}")
    return [f"{row.case}, {row.mode}: {note}" for note in notes]


def verify_json(row: Row) -> dict[str, Any]:
    record = {**dataclasses.asdict(row), "holds": row.holds}
    record["exercised"] = {JSON_KEYS.get(name, name): value for name, value in record["exercised"].items()}
    for side in ("stock", "patched"):
        record[side]["log"] = evidence(getattr(row, side))
    return record
