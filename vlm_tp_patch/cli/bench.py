"""`vlm-tp-patch bench`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

from ..harness import images, process
from ..harness.bench import report, requests
from ..harness.bench import run as bench
from .long_runs import OK, begin


def command(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # vLLM, if a kernel imports it, logs to standard output
        text = _requests(args) if args.requests else _tower(args)
    print(text)
    return OK


def _tower(args: argparse.Namespace) -> str:
    if args.image or (args.rest and not args.model):
        raise ValueError("--image, and arguments after `--` without --model, need --requests")
    progress = begin("torch", "timm")
    model, modes = args.model or bench.DEEPSEEK_TOWER, list(dict.fromkeys(args.mode or ("auto", "weights")))
    try:
        result = bench.run(model, args.tp, args.tiles, modes, args.dtype, progress, args.size or (), args.rest)
    except process.RunFailed as failure:
        raise ValueError(f"{model} can't be timed: a call of its tower raised {failure}") from failure
    return json.dumps(result, indent=2) if args.json else report.text(result)


def _requests(args: argparse.Namespace) -> str:
    if not args.model:
        raise ValueError("--requests needs --model")
    if args.tiles or args.mode:
        raise ValueError("--tiles and --mode are for a tower alone; with --requests, set VLM_TP_PATCH_MODE")
    progress = begin("vllm")
    for file in args.image:
        images.check(file)
    pictures = list(dict.fromkeys([*args.image, *(args.size or ())])) or [(1280, 960)]
    words = [*([f"--dtype={args.dtype}"] if args.dtype else []), *args.rest]
    result = requests.run(args.model, args.tp or [1], pictures, args.requests, words, progress)
    return json.dumps(result, indent=2) if args.json else requests.text(result)
