"""The options of `vlm-tp-patch verify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ... import settings
from ..values import SEVERAL, model, positive, text


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after `--` go to vLLM. Exit code: 0 all hold, 1 a regression, 2 could not run."
    option = parser.add_argument
    option("--case", **SEVERAL, help="run only these built-in cases")
    option("--list", action="store_true", help="list the built-in cases")
    option("--model", type=model, metavar="NAME_OR_FOLDER", help="check this model instead")
    option("--tp", type=positive, default=2, metavar="N", help="tensor-parallel size (default: 2)")
    option("--mode", **SEVERAL, choices=settings.MODES, help=f"default: data weights; with --model, {settings.MODE}")
    option("--require-split", action="store_true", help="fail a run in which no call of a tower was split")
    option("--image", **SEVERAL, type=text, metavar="FILE", help="images for the prompt")
    option("--video", **SEVERAL, type=text, metavar="FILE", help="videos for the prompt")
    option("--prompt", type=text, metavar="TEXT", help="put into the chat template, unless it has placeholders")
    option("--max-tokens", type=positive, metavar="N", help="of each answer (default: 8; with --model, 16)")
    option("--trust-remote-code", action="store_true", help="let the model run its own code")
    option("--timeout", type=positive, metavar="SECONDS", help="for each run (default: 300; with --model, 1800)")
    option("--verbose", action="store_true", help="also print what each run exercised, and its engine arguments")
    option("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
