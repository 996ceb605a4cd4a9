"""The arguments of `vlm-tp-patch`. A command's own file is imported only when it is run."""

from __future__ import annotations

import argparse
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, install, settings


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    args = _parser().parse_args(words[:cut])
    args.rest = words[cut + 1 :]
    try:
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


def _size(text: str) -> tuple[int, int]:
    width, times, height = text.lower().partition("x")
    if not times:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1280x960")
    return _positive(width), _positive(height)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vlm-tp-patch", description="Tensor-parallel fixes for VLMs in stock vLLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    made = {}
    for name, action, summary in (
        ("status", "status:command", "what each patch does to the installed vLLM"),
        ("verify", "verify:command", "check stock's and the shim's answers against a reference"),
        ("bench", "bench:command", "time a vision tower, stock against patched"),
        ("run", "switch:run", "run the command after `--` with the shim on"),
        ("enable", "switch:enable", "switch on for every Python of this environment"),
        ("disable", "switch:disable", "undo enable"),
    ):
        made[name] = commands.add_parser(name, help=summary, description=summary)
        made[name].set_defaults(action=action)
        if name in ("status", "verify", "bench"):
            made[name].add_argument("--json", action="store_true", help="print JSON")

    made["verify"].epilog = "Arguments after `--` go to vLLM. Exit code: 0 all hold, 1 a regression, 2 could not run."
    option = made["verify"].add_argument
    option("--case", nargs="+", action="extend", default=[], help="run only these built-in cases")
    option("--list", action="store_true", help="list the built-in cases")
    option("--model", metavar="NAME_OR_FOLDER", help="check this model instead")
    option("--tp", type=_positive, default=2, metavar="N", help="tensor-parallel size (default: 2)")
    option("--image", nargs="+", action="extend", default=[], metavar="FILE", help="images for the prompt")
    option("--prompt", metavar="TEXT", help="put into the chat template, unless it has image placeholders")
    option("--trust-remote-code", action="store_true", help="let the model run its own code")
    option("--timeout", type=_positive, metavar="SECONDS", help="for each run (default: 300; with --model, 1800)")
    option("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    option = made["bench"].add_argument
    option("--model", metavar="NAME_OR_FOLDER", help="a timm or Hugging Face model (default: DeepSeek-VL2's tower)")
    option("--tp", type=_positive, nargs="+", metavar="N", help="default: 1 2 4 8; on a CPU, 1 2")
    option("--tiles", type=_positive, nargs="+", metavar="N", help="or images; default: 10 2; on a CPU, 2")
    option("--size", type=_size, nargs="+", metavar="WxH", help="in pixels (default: the tower's own, or 1280x960)")
    option("--mode", nargs="+", choices=settings.MODES, default=["auto", "weights"], help="default: auto weights")
    option("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16; on a CPU, float32")
    return parser
