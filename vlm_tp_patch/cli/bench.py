"""`vlm-tp-patch bench`."""

from __future__ import annotations

import argparse
import json

from ..harness import process
from ..harness.bench import report
from ..harness.bench import run as bench
from .long_runs import OK, begin


def command(args: argparse.Namespace) -> int:
    progress = begin("torch", "timm")
    try:
        model = args.model or bench.DEEPSEEK_TOWER
        result = bench.run(model, args.tp, args.tiles, args.mode, args.dtype, progress, args.size or ())
    except process.RunFailed as failure:
        raise ValueError(f"the benchmark failed: {failure}") from failure
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    return OK
