"""`vlm-tp-patch bench`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from ..harness import process
from ..harness.bench import report
from ..harness.bench import run as bench
from . import bench_requests
from .long_runs import CANNOT_RUN, OK, begin


def command(args: argparse.Namespace) -> int:
    if args.requests:
        return bench_requests.command(args)
    with contextlib.redirect_stdout(sys.stderr):  # vLLM, if a kernel imports it, logs to standard output
        result = _tower(args)
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    return CANNOT_RUN if result["errors"] else OK


def _tower(args: argparse.Namespace) -> dict[str, Any]:
    if args.image or (args.rest and not args.model):
        raise ValueError("--image, and arguments after `--` without --model, need --requests")
    if args.workload or args.against or args.rounds or args.side_by_side or args.base_url:
        raise ValueError("--workload, --against, --rounds, --side-by-side and --base-url need --requests")
    progress = begin("torch", "timm")
    model, modes = args.model or bench.DEEPSEEK_TOWER, list(dict.fromkeys(args.mode or ("auto", "weights")))
    try:
        return bench.run(model, args.tp, args.tiles, modes, args.dtype, progress, args.size or (), args.rest)
    except process.RunFailed as failure:
        raise ValueError(f"{model} can't be timed: {failure}") from failure
