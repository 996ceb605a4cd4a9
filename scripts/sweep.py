"""Compare parallelize() with the unsplit model on tiny versions of timm's and Transformers' vision towers.

Exits with 1 if any is wrong. docs/reference/sweep.md describes the method.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/reference/sweep.md"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these towers, named as in the table")
    parser.add_argument("--sample", type=int, metavar="N", help="N towers, drawn at random")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the sample")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results, with each call's shares")
    parser.add_argument("--before", type=Path, metavar="FILE", help="compare with an earlier run's JSON")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/reference/sweep.md")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="after which a silent rank counts as hung")
    options = parser.parse_args()
    if options.write and (options.only or options.sample is not None):
        parser.error("--write needs the whole sweep")

    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    sys.path.insert(0, str(ROOT / "tests/helpers"))
    from sweep import run, table  # the folder beside this file

    try:
        towers = run.choose(options.only, options.sample, options.seed)
        before = table.load(options.before) if options.before else None
    except (LookupError, OSError, ValueError) as error:
        parser.error(str(error))
    results = []
    for result in run.sweep(towers, options.time_limit or run.TIME_LIMIT):
        results.append(result)
        print(table.line(result), flush=True)
    if options.json:
        table.save(results, options.json)
    if options.write:
        table.rewrite(PAGE, results, before)
    print("\n" + table.summary(results, before))
    return int(bool(table.wrong(results)))


if __name__ == "__main__":
    sys.exit(main())
