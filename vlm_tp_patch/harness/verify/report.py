"""How the results of `verify` are printed and stored."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..tables import number, table
from .judge import HANGS, RIGHT, WRONG, Outcome
from .trial import Row

LOG_LINES = 40


def evidence(outcome: Outcome) -> str:
    """After a hang, every process's stack. Otherwise the end of the log."""
    if outcome.verdict == HANGS:
        return outcome.log[outcome.log.find("--- stack of process") :]
    return "" if outcome.verdict == RIGHT else "\n".join(outcome.log.splitlines()[-LOG_LINES:])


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
        if with_answers:
            sides = {row.reference: row.expected, "stock": row.stock.answers, "patched": row.patched.answers}
            lines += [f"{side}: {text!r}" for side, texts in sides.items() for text in texts]
            if row.holds and row.patched.weights_per_rank is None:
                lines.append("No vision tower was split in this run; see docs/troubleshooting.md if you expected one.")
        if not row.holds:
            lines.append(f"\nREGRESSION in {row.case}, mode {row.mode}: {row.patched.detail}")
            lines += [evidence(row.patched)] if row.patched.verdict != WRONG else []
    return "\n".join(lines)


def verify_json(row: Row) -> dict[str, Any]:
    record = {**dataclasses.asdict(row), "holds": row.holds}
    for side in ("stock", "patched"):
        record[side]["log"] = evidence(getattr(row, side))
    return record


def write_junit(path: Path, rows: Sequence[Row], errors: Sequence[str], changed: Sequence[str]) -> None:
    suite = ElementTree.Element("testsuite", name="vlm-tp-patch verify")

    def add(name: str, seconds: float = 0, kind: str = "", message: str = "", text: str = "") -> None:
        test = ElementTree.SubElement(suite, "testcase", classname="verify", name=name, time=f"{seconds:.1f}")
        if kind:
            message, text = (re.sub(r"[\x00-\x08\x0b-\x1f]", "", part) for part in (message, text))  # not XML
            ElementTree.SubElement(test, kind, message=message).text = text

    for row in rows:
        own = row.patched
        add(f"{row.case}[{row.mode}]", own.seconds, "" if row.holds else "failure", own.detail, evidence(own))
    add("installed files", 0, "failure" if changed else "", "files differ from their wheels", "\n".join(changed))
    for error in errors:
        add(error.partition(":")[0], 0, "error", error)
    for counter, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        suite.set(counter, str(len(list(suite.iter(tag)))))
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
