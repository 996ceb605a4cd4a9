"""The arguments of `vlm-tp-patch`. A command's own file is imported only when it is run."""

from __future__ import annotations

import argparse
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from .. import __version__, install
from .options import bench, plan, verify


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
    plan.add_to(made["plan"])
    verify.add_to(made["verify"])
    bench.add_to(made["bench"])
    return parser
