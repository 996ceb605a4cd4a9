"""Write docs/reference/tp-sizes.md: the TP sizes at which popular checkpoints start, as stock and with the shim.

Prints the cause for each size at which the shim doesn't start. Exits with 1 if a checkpoint can't be tried at all.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from layouts import checkpoints, page  # the folder beside this file

from vlm_tp_patch.harness import environment, process
from vlm_tp_patch.harness.plan import run

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/tp-sizes.md"
TIME_LIMIT = 1200  # seconds, for one checkpoint's sixteen builds


def try_checkpoint(name: str) -> list[page.Attempts]:
    """Return stock's attempts and the shim's."""
    with tempfile.TemporaryDirectory() as folder:
        process.value_of(checkpoints.write, name, Path(folder))
        job = run.try_sizes, folder, list(run.SIZES), []
        return process.value_of(*job, env={environment.RECORDS: ""}, timeout=TIME_LIMIT)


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
            stock, patched = try_checkpoint(name)
        except ValueError as error:
            print(f"{name}: not tried, so its rows are unchanged: {error}", flush=True)
            has_failed = True
            continue
        page.update(options.page, name, stock, patched)
        print(f"{name}: stock starts at {page.starting(stock)}; the shim at {page.starting(patched)}", flush=True)
        for size, attempt in patched.items():
            if not attempt["starts"]:
                print(f"  TP={size}: {attempt['cause']}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
