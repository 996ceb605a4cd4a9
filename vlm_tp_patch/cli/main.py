"""The arguments of `vlm-tp-patch`. A command's own file is imported only when it is run."""

from __future__ import annotations

import argparse
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from .. import install
from ..build_id import build_id
from . import deployment
from .options import bench, plan, verify

TAKE_A_MODEL = {"plan": plan, "verify": verify, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(list(sys.argv[1:] if argv is None else argv))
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


def parse(words: list[str]) -> argparse.Namespace:
    """Read the command line. `rest` has the words after `--`, less those that `deployment.resolve` takes."""
    cut = words.index("--") if "--" in words else len(words)
    args, unknown = _parser().parse_known_args(bench.attach_values(words[:cut]))
    args.rest = words[cut + 1 :]
    if unknown:
        _refuse(unknown, args.command)
    if args.command in TAKE_A_MODEL:
        deployment.resolve(args, several_sizes=args.command == "bench")
    elif args.rest and args.command != "run":
        raise ValueError(f"{args.command} takes no arguments after `--`")
    return args


def _refuse(unknown: list[str], command: str) -> None:
    from ..harness.causes import without_values

    advice = "; vLLM's arguments go after `--`" if command in TAKE_A_MODEL else ""
    raise ValueError(without_values(f"unrecognized arguments: {' '.join(unknown)}") + advice)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vlm-tp-patch", description="Tensor-parallel fixes for VLMs in stock vLLM.")
    parser.add_argument("--version", action="version", version=build_id())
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
    made["run"].add_argument("--cpu", action="store_true", help="try `vllm serve` on the CPU stand-in, without a GPU")
    for name, options in TAKE_A_MODEL.items():
        options.add_to(made[name])
        deployment.add_to(made[name])
    return parser
