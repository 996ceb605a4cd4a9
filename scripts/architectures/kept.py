"""Results on disk, so that a run can be resumed and a single row repeated."""

from __future__ import annotations

import json
from pathlib import Path

from .verdicts import Result


def read(folder: Path) -> dict[str, Result]:
    return {file.stem: Result(**json.loads(file.read_text())) for file in folder.glob("*.json")}


def write(folder: Path, name: str, result: Result) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.log").write_text(result.log)
    (folder / f"{name}.json").write_text(json.dumps(result._replace(log="")._asdict()))
