"""The options of `vlm-tp-patch bench`."""

from __future__ import annotations

import argparse

from ... import settings
from ..values import SEVERAL, model, positive, size, text


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --requests, arguments after `--` go to `vllm serve`."
    option = parser.add_argument
    option(
        "--model", type=model, metavar="NAME_OR_FOLDER", help="timm's or Hugging Face's (default: DeepSeek-VL2's tower)"
    )
    option("--tp", type=positive, nargs="+", metavar="N", help="default: 1 2 4 8; on a CPU, 1 2; with --requests, 1")
    option("--size", type=size, nargs="+", metavar="WxH", help="in pixels (default: the tower's default, or 1280x960)")
    option("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16; on a CPU, float32")
    option = parser.add_argument_group("a tower alone").add_argument
    option("--tiles", type=positive, nargs="+", metavar="N", help="or images; default: 10 2; on a CPU, 2")
    option("--mode", nargs="+", choices=settings.MODES, help="default: auto weights")
    option = parser.add_argument_group("end-to-end requests, through `vllm serve`").add_argument
    option(
        "--requests", type=positive, nargs="?", const=32, metavar="N", help="N in turn, then 4N at once (default: 32)"
    )
    option("--image", **SEVERAL, type=text, metavar="FILE", help="in place of generated photographs")
