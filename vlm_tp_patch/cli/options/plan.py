"""The options of `vlm-tp-patch plan`."""

from __future__ import annotations

import argparse

from ..values import model, positive


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "After `--` goes a `vllm serve` line, or only its arguments. "
        "Exit code: 0 it starts, 1 not at this TP size, 2 could not run."
    )
    parser.add_argument("--model", type=model, metavar="NAME_OR_FOLDER", help="the same as MODEL")
    parser.add_argument("--tp", type=positive, default=2, metavar="N", help="tensor-parallel size (default: 2)")
