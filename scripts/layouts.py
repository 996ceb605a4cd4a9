"""Write docs/reference/tp-sizes.md: the TP sizes at which popular checkpoints start, as stock and with the shim.

Exits with 1 if a checkpoint can't be tried at all.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from layouts import checkpoints, page  # the folder beside this file

from vlm_tp_patch.harness import process
from vlm_tp_patch.harness.plan import run

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/tp-sizes.md"


def plan_of(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        process.value_of(checkpoints.write, name, Path(folder))
        return run.run(folder, 1, [], progress=lambda _: None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="redo only these rows")
    parser.add_argument("--page", type=Path, default=PAGE, help="write this file instead")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in checkpoints.CHECKPOINTS]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(checkpoints.CHECKPOINTS)}")

    has_failed = False
    for name in options.names or checkpoints.CHECKPOINTS:
        try:
            plan = plan_of(name)
        except ValueError as error:
            print(f"{name}: not tried, so its rows are unchanged: {error}", flush=True)
            has_failed = True
            continue
        page.update(options.page, name, plan)
        print("{}: stock starts at {}; the shim at {}".format(name, *page.sizes_that_work(plan)), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
