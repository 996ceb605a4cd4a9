"""The arguments of `vlm-tp-patch`. A command's own file is imported only when it is run."""

from __future__ import annotations

import argparse
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__, install, settings
from .values import model, positive, size, text

SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    args = _parser().parse_args(words[:cut])
    args.rest = words[cut + 1 :]
    try:
        if args.rest and args.command in ("status", "enable", "disable"):
            raise ValueError(f"{args.command} takes no arguments after `--`")
        install()
        return int(pkgutil.resolve_name(f"{__package__}.{args.action}")(args))
    except (ValueError, OSError) as error:
        print(f"vlm-tp-patch: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python would exit with 1, which means a regression
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vlm-tp-patch", description="Tensor-parallel fixes for VLMs in stock vLLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    made = {}
    for name, action, summary in (
        ("status", "status:command", "what each patch does to the installed vLLM"),
        ("plan", "plan:command", "what the shim will do for a model; needs no weights and no GPU"),
        ("verify", "verify:command", "check stock's and the shim's answers against a reference"),
        ("bench", "bench:command", "time a vision tower or end-to-end requests, stock against patched"),
        ("run", "switch:run", "run the command after `--` with the shim on"),
        ("enable", "switch:enable", "switch on for every Python of this environment"),
        ("disable", "switch:disable", "undo enable"),
    ):
        made[name] = commands.add_parser(name, help=summary, description=summary)
        made[name].set_defaults(action=action)
        if name in ("status", "plan", "verify", "bench"):
            made[name].add_argument("--json", action="store_true", help="print JSON")
    _plan_options(made["plan"])
    _verify_options(made["verify"])
    _bench_options(made["bench"])
    return parser


def _plan_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after `--` go to vLLM. Exit code: 0 it starts, 1 not at this TP size, 2 could not run."
    parser.add_argument("model", type=model, metavar="MODEL", help="a name or a folder")
    parser.add_argument("--tp", type=positive, default=2, metavar="N", help="tensor-parallel size (default: 2)")


def _verify_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after `--` go to vLLM. Exit code: 0 all hold, 1 a regression, 2 could not run."
    option = parser.add_argument
    option("--case", **SEVERAL, help="run only these built-in cases")
    option("--list", action="store_true", help="list the built-in cases")
    option("--model", type=model, metavar="NAME_OR_FOLDER", help="check this model instead")
    option("--tp", type=positive, default=2, metavar="N", help="tensor-parallel size (default: 2)")
    option("--mode", **SEVERAL, choices=settings.MODES, help=f"default: data weights; with --model, {settings.MODE}")
    option("--require-split", action="store_true", help="fail a run in which no call of a tower was split")
    option("--image", **SEVERAL, type=text, metavar="FILE", help="images for the prompt")
    option("--prompt", type=text, metavar="TEXT", help="put into the chat template, unless it has image placeholders")
    option("--trust-remote-code", action="store_true", help="let the model run its own code")
    option("--timeout", type=positive, metavar="SECONDS", help="for each run (default: 300; with --model, 1800)")
    option("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def _bench_options(parser: argparse.ArgumentParser) -> None:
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
