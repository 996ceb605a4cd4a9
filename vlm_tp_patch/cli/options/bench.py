"""The options of `vlm-tp-patch bench`."""

from __future__ import annotations

import argparse

from ... import settings
from ..values import SEVERAL, model, positive, size, text


def attach_values(words: list[str]) -> list[str]:
    """Join `--against` to its value, which argparse takes for an option of ours if it is like `--enforce-eager`."""
    rest = iter(words)
    return [
        f"{word}={value}" if word == "--against" and (value := next(rest, None)) is not None else word for word in rest
    ]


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
    count = "how many in a round: N in turn, and 4N at once; fewer of the costly ones (default: 32)"
    option("--requests", type=positive, nargs="?", const=32, metavar="N", help=count)
    workloads = (
        "small, ordinary, large, several, chat, video, load, documents, stalls, offline, embedding, "
        "or a file with one request a line (default: ordinary and load, as one table)"
    )
    option("--workload", **SEVERAL, type=text, metavar="NAME_OR_FILE", help=workloads)
    option("--image", **SEVERAL, type=text, metavar="FILE", help="in place of generated photographs")
    against = "also run stock with `[VAR=value ...] [best-flags] [vLLM's arguments]`; `stock` shows the noise"
    option("--against", action="append", default=[], metavar="ARGS", help=against)
    option("--rounds", type=positive, metavar="N", help="the sides take so many turns (default: 3)")
    together = "keep all servers up, in place of starting each for each round; on a GPU, give --kv-cache-memory-bytes"
    option("--side-by-side", action="store_true", help=together)
    option("--base-url", **SEVERAL, type=text, metavar="URL", help="measure running servers, against the first")
