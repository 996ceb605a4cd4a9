"""`vlm-tp-patch plan`."""

from __future__ import annotations

import argparse
import json

from ..harness.plan import report
from ..harness.plan import run as plan
from .long_runs import OK, begin

DOES_NOT_START = 1


def command(args: argparse.Namespace) -> int:
    if not args.model:
        raise ValueError("plan needs a model: `plan MODEL`, or `plan -- vllm serve MODEL ...`")
    result = plan.run(args.model, args.tp, args.rest, begin("vllm"))
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    return OK if result["patched"]["starts"] else DOES_NOT_START
