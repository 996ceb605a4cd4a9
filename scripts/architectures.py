"""Compare the encoder of each of vLLM's multimodal architectures with stock's, on two CPU ranks.

Exits with 1 if any is wrong. docs/architectures.md describes the method.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/architectures.md"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these, named as in the table or as in vLLM")
    parser.add_argument("--mode", default="auto", choices=("auto", "data", "weights"), help="VLM_TP_PATCH_MODE")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/architectures.md")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each architecture's output there")
    parser.add_argument("--time-limit", type=int, metavar="SECONDS", help="after which a run counts as hung")
    options = parser.parse_args()
    if options.write and options.names:
        parser.error("--write needs all architectures")

    sys.path.insert(0, str(ROOT / "tests"))
    from architectures import run, table, verdicts

    known = {table.short(name): name for name in run.names()}
    chosen = [table.short(name) for name in options.names or known]
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"not among this vLLM's multimodal architectures: {', '.join(unknown)}")
    results = []
    for name in chosen:
        results.append(run.run(known[name], options.mode, options.time_limit or run.TIME_LIMIT))
        print(table.line(results[-1]), flush=True)
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{name}.log").write_text(results[-1].log)
    if options.write:
        table.rewrite(PAGE, results, options.mode)
    print("\n" + table.summary(results))
    return int(any(result.verdict == verdicts.WRONG for result in results))


if __name__ == "__main__":
    sys.exit(main())
