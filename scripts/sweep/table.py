"""The results as JSON and as Markdown."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from importlib import metadata
from pathlib import Path

from .run import LIBRARIES, Result
from .verdicts import MODES, MOST_SHARE, SHARED, WHOLE, WRONG, Outcome

MARKER = "<!-- The rest is written by scripts/sweep.py --write. -->"


def save(results: list[Result], file: Path) -> None:
    records = [dataclasses.asdict(result) for result in results]
    for record, result in zip(records, results):
        for mode, outcome in result.outcomes.items():
            record["outcomes"][mode]["verdict"] = outcome.verdict
    file.write_text(json.dumps({"versions": _versions(), "towers": records}, indent=1) + "\n")


def load(file: Path) -> list[Result]:
    results = [Result(**record) for record in json.loads(file.read_text())["towers"]]
    for result in results:
        for mode, record in result.outcomes.items():
            del record["verdict"]
            result.outcomes[mode] = Outcome(**record)
    return results


def wrong(results: list[Result]) -> list[str]:
    return [
        f"{result.name} ({mode}): {outcome.problems[0]}"
        for result in results
        for mode, outcome in result.outcomes.items()
        if outcome.verdict == WRONG
    ]


def no_longer_shared(results: list[Result], before: list[Result]) -> list[str]:
    """The towers, and the single calls of towers, that were shared with nothing wrong and now are not."""
    earlier = {result.name: result.outcomes for result in before}
    losses = []
    for result in results:
        for mode, then in earlier.get(result.name, {}).items():
            now = result.outcomes.get(mode)
            calls = [call for call in then.shared_calls if now is None or call not in now.shared_calls]
            if then.verdict == SHARED and (now is None or now.verdict != SHARED):
                losses.append(f"{result.name} ({mode}): {cell(now) if now else 'not tried'}")
            elif calls:
                caveat = ", though other calls were wrong" if then.verdict == WRONG else ""
                losses.append(f"{result.name} ({mode}), only for {', '.join(calls)}{caveat}")
    return losses


def cell(outcome: Outcome) -> str:
    if outcome.verdict == WRONG:
        return f"wrong: {outcome.problems[0]}"
    because = f"because {outcome.reasons[0]}" if outcome.reasons else "no reason given"
    if outcome.verdict == WHOLE:
        return f"whole, {because}"
    shares = " / ".join(f"{share:.0%}" for share in outcome.shares[outcome.shared_calls[0]].values())
    whole_calls = [call for call, by_ranks in outcome.shares.items() if min(by_ranks.values()) > MOST_SHARE]
    return f"shared {shares}" + (f", but not {', '.join(whole_calls)}" if whole_calls else "")


def line(result: Result) -> str:
    cells = [f"{mode}: {cell(outcome)}" for mode, outcome in result.outcomes.items()]
    return f"{result.name}: {' | '.join(cells) or f'not tried: {result.not_tried}'}"


def summary(results: list[Result], before: list[Result] | None = None) -> str:
    """The counts. Those of `before` cover the same towers."""
    names = {result.name for result in results}
    runs = [results] if before is None else [[result for result in before if result.name in names], results]
    rows = []
    for library in LIBRARIES:
        for mode in MODES:
            counts = [Counter(_verdict(result, mode) for result in run if result.library == library) for run in runs]
            columns = [" → ".join(str(count[kind]) for count in counts) for kind in (SHARED, WHOLE, WRONG, None)]
            rows.append([library, mode, *columns])
    parts = [_table(["Library", "Mode", "Shared", "Whole", "Wrong", "Not tried"], rows)]
    if before is not None:
        parts.insert(0, "Each count is given before → after.")
        parts.append(_listing("Shared rightly before, and not now", no_longer_shared(results, before)))
    return "\n\n".join([*parts, _listing("Wrong", wrong(results))])


def rewrite(page: Path, results: list[Result], before: list[Result] | None = None) -> None:
    versions = ", ".join(f"{package} {version}" for package, version in _versions().items())
    parts = [page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    parts += ["## Counts", f"With {versions}.", summary(results, before)]
    for library in LIBRARIES:
        tried = [result for result in results if result.library == library and result.outcomes]
        verdicts = [(result.name, tuple(map(cell, result.outcomes.values()))) for result in tried]
        parts += [f"## {library}", _table(["Towers", *MODES], _grouped(verdicts))]
    reasons = [(result.name, (result.not_tried,)) for result in results if result.not_tried]
    parts += ["## Not tried", _table(["Towers", "Reason"], _grouped(reasons))]
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _verdict(result: Result, mode: str) -> str | None:
    return result.outcomes[mode].verdict if mode in result.outcomes else None


def _versions() -> dict[str, str]:
    return {package: metadata.version(package) for package in ("torch", *LIBRARIES)}


def _grouped(rows: list[tuple[str, tuple]]) -> list[list[str]]:
    """One row for all the towers that have the same cells."""
    groups: dict[tuple, list[str]] = {}
    for name, cells in rows:
        groups.setdefault(cells, []).append(name)
    return [[", ".join(names), *cells] for cells, names in groups.items()]


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", "\\|") for text in cells) + " |" for cells in lines)


def _listing(title: str, entries: list[str]) -> str:
    return f"{title}:\n\n" + "\n".join(f"- {entry}" for entry in entries) if entries else f"{title}: none."
