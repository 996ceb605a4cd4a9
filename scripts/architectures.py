"""Compare the encoder of each of vLLM's multimodal architectures with stock's, on two CPU ranks.

Exits with 1 if any is wrong. docs/reference/architectures.md describes the method.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/reference/architectures.md"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these, named as in the table or as in vLLM")
    parser.add_argument("--mode", default="auto", choices=("auto", "data", "weights"), help="VLM_TP_PATCH_MODE")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/reference/architectures.md")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep results and logs there; run only those named, or missing"
    )
    parser.add_argument("--time-limit", type=int, metavar="SECONDS", help="after which a run counts as hung")
    options = parser.parse_args()

    sys.path.insert(0, str(ROOT / "tests/helpers"))
    from architectures import kept, run, table, verdicts  # the folder beside this file

    known = {table.short(name): name for name in run.names()}
    results = kept.read(options.keep / options.mode) if options.keep else {}
    chosen = [table.short(name) for name in options.names] or [name for name in known if name not in results]
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"not among this vLLM's multimodal architectures: {', '.join(unknown)}")
    if options.write and known.keys() - {*results, *chosen}:
        parser.error("--write needs all architectures, run now or kept")
    for name in chosen:
        results[name] = run.run(known[name], options.mode, options.time_limit or run.TIME_LIMIT)
        print(table.line(results[name]), flush=True)
        if options.keep:
            kept.write(options.keep / options.mode, name, results[name])
    rows = [results[name] for name in known if name in results]
    if options.write:
        table.rewrite(PAGE, rows, options.mode)
    print("\n" + table.summary(rows))
    return int(any(row.verdict == verdicts.WRONG for row in rows))


if __name__ == "__main__":
    sys.exit(main())
