"""The ways in which a native encoder is timed, and a journal that keeps their figures if a later one fails."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Optional

from .. import process

PATCHED, STOCK, DATA = "patched", "stock", "stock with its data flag"
GRAPHS, DATA_GRAPHS = "stock with its encoder graphs", "stock with its data flag and encoder graphs"
BUILDS = {PATCHED: (PATCHED,), STOCK: (STOCK, GRAPHS), DATA: (DATA, DATA_GRAPHS)}  # the variants that share a model
Cell = tuple[str, int]  # a variant and a TP size
Figures = Optional[list[dict[str, Any]]]  # for each load; None if the model lacks the variant


def cells(sizes: Sequence[int], with_stock: bool) -> list[Cell]:
    """Return the cells in the order in which they are timed."""
    builds = BUILDS if with_stock else [PATCHED]
    return [(variant, tp) for build in builds for tp in sizes if tp > 1 or build != DATA for variant in BUILDS[build]]


def note(journal: Path, cell: Cell, figures: Figures) -> None:
    with journal.open("a") as file:
        print(json.dumps([*cell, figures]), file=file)


def collect(run: Callable[[list[Cell], Path], Any], todo: list[Cell]) -> tuple[dict[Cell, Figures], list[str]]:
    """Return the figures that `run` notes in a process of its own, and its failures.

    A failed capture can leave CUDA unusable, so a new process goes on with the other variants.
    """
    found: dict[Cell, Figures] = {}
    errors = []
    with tempfile.NamedTemporaryFile("r") as journal:
        while todo:
            failure = None
            try:
                run(todo, Path(journal.name))
            except process.RunFailed as error:
                failure = error
            found.update({(variant, tp): figures for variant, tp, figures in map(json.loads, journal.readlines())})
            if todo := [cell for cell in todo if cell not in found]:
                failed, tp = todo[0]
                errors.append(f"{failed} failed at TP={tp}: {failure}")
                todo = [cell for cell in todo if cell[0] not in BUILDS.get(failed, [failed])]
    return found, errors
