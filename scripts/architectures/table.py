"""The results as lines of text and as Markdown."""

from __future__ import annotations

import re
from collections import Counter
from importlib import metadata
from pathlib import Path

from .verdicts import LEFT_ALONE, NOT_TRIED, SHARED, WRONG, Result

MARKER = "<!-- The rest is written by scripts/architectures.py --write. -->"
VERDICTS = (WRONG, SHARED, LEFT_ALONE, NOT_TRIED)


def short(name: str) -> str:
    return name.removesuffix("ForConditionalGeneration")


def line(result: Result) -> str:
    return "; ".join(filter(None, [f"{short(result.name)}: {result.verdict}", _shares(result), result.remarks]))


def summary(results: list[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return f"Of {len(results)} architectures: " + ", ".join(f"{counts[kind]} {kind}" for kind in VERDICTS) + "."


def rewrite(page: Path, results: list[Result], mode: str) -> None:
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("vllm", "transformers", "torch"))
    parts = [page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    parts += ["## Counts", f"With {versions} and `VLM_TP_PATCH_MODE={mode}`.\n{summary(results)}"]
    for verdict in VERDICTS:
        groups: dict[tuple, list[str]] = {}
        for result in results:
            if result.verdict == verdict:
                remarks = result.remarks.partition(": ")[0] if verdict == NOT_TRIED else result.remarks
                cells = (_shares(result), _cell(remarks))[verdict in (WRONG, NOT_TRIED) :]
                groups.setdefault(cells, []).append(short(result.name))
        if groups:
            header = ["Architectures", *(["Why"] if verdict in (WRONG, NOT_TRIED) else ["Busiest rank", "Remarks"])]
            rows = [header, ["---"] * len(header), *([", ".join(names), *cells] for cells, names in groups.items())]
            parts += [f"## {verdict.capitalize()}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _shares(result: Result) -> str:
    return ", ".join(f"{modality} {share:.0%}" for modality, share in result.shares.items())


def _cell(text: str) -> str:
    """Without the inputs and paths that errors quote, or the exceptions behind what was not tried."""
    text = re.sub(r" on data=[^;]*| \[type=[^;]*|'/\S+'", "", text)
    text = re.sub(r"(not tried with [^:]*):[^;]*", r"\1", text)
    return text.replace("|", "\\|").replace("<", "&lt;")
