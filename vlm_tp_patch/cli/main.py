"""The `vlm-tp-patch` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, install, settings, status
from ..hooks import startup
from ..hooks.patch import FAILED, PENDING, UNSUPPORTED
from ..hooks.registry import registry, target_of
from ..patches import NEWEST_TESTED


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    args = _parser().parse_args(words[:cut])
    args.rest = words[cut + 1 :]
    try:
        install()
        return int(args.action(args))
    except (ValueError, OSError) as error:
        print(f"vlm-tp-patch: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python would exit with 1, which means a regression
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130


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
        ("status", _status, "what each patch does to the installed vLLM"),
        ("verify", _verify, "check stock's and the shim's answers against a reference"),
        ("bench", _bench, "time a vision tower, stock against patched"),
        ("run", _run, "run the command after `--` with the shim on"),
        ("enable", _enable, "switch on for every Python of this environment"),
        ("disable", _disable, "undo enable"),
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
    option("--tiles", type=_positive, nargs="+", metavar="N", help="default: 10 2; on a CPU, 2")
    option("--mode", nargs="+", choices=settings.MODES, default=["auto", "weights"], help="default: auto weights")
    option("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16; on a CPU, float32")
    return parser


def _status(args: argparse.Namespace) -> int:
    from ..harness import environment

    switch = _switch()
    problems = {}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with contextlib.redirect_stdout(sys.stderr):  # a patch shows its state once its target is imported
        for name, patch in registry.patches.items():
            target = target_of(patch)
            if target and registry.state(name) == PENDING:
                try:
                    importlib.import_module(target)
                except Exception as error:
                    problems[name] = f"{target} can't be imported here: {type(error).__name__}: {error}"
    records = [r._replace(reason=problems.get(r.name, r.reason)) if r.state == PENDING else r for r in status()]
    vllm, untested = environment.version("vllm"), environment.release()[:2] > NEWEST_TESTED
    chosen = registry.settings
    if args.json:
        facts = {"version": __version__, "vllm": vllm, "untested": untested, "switch": switch}
        patches = [record._asdict() for record in records]
        print(json.dumps({**facts, "mode": chosen.mode, "strict": chosen.strict, "patches": patches}, indent=2))
    else:
        print(
            f"vlm_tp_patch {__version__}, vLLM {vllm or 'not installed'}, mode {chosen.mode}"
            + ", strict" * chosen.strict
        )
        if untested:
            print("This vLLM release is untested. Patches still decide from its code; run `vlm-tp-patch verify`.")
        print(f"Switch: {switch}\n")
        for record in sorted(records, key=lambda record: record.state):
            start = f"{record.name:<24}{record.state:<13}"
            print(textwrap.fill(record.reason, 120, initial_indent=start, subsequent_indent=" " * len(start)))
    broken = [record.name for record in records if record.state in (FAILED, UNSUPPORTED)]
    if broken and not args.json:
        print(f"\nvLLM runs without {', '.join(broken)}. For those, use a release in docs/compatibility.md.")
        print(f"To do without them and silence the warnings, set {settings.SKIP}={','.join(broken)}.")
    return 1 if broken else 0


def _switch() -> str:
    if not registry.settings.enabled:
        return f"off, because {settings.SWITCH}={os.environ[settings.SWITCH]}"
    if startup.pth_file().exists():
        return f"on for this environment, through {startup.pth_file()}"
    if os.environ.get(settings.SWITCH, "").strip():
        return f"on, because {settings.SWITCH}={os.environ[settings.SWITCH]}"
    return f"off until asked for: `import vlm_tp_patch`, {settings.SWITCH}=1 or `vlm-tp-patch run`. Once on:"


def _verify(args: argparse.Namespace) -> int:
    from .harness_commands import run_verify

    return run_verify(args)


def _bench(args: argparse.Namespace) -> int:
    from .harness_commands import run_bench

    return run_bench(args)


def _run(args: argparse.Namespace) -> int:
    if not args.rest:
        raise ValueError("usage: vlm-tp-patch run -- COMMAND [ARGUMENT ...]")
    try:
        startup.run(args.rest)
    except OSError as error:
        print(f"vlm-tp-patch: can't run {args.rest[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _enable(args: argparse.Namespace) -> int:
    startup.pth_file().write_text(startup.PTH_LINE)
    print(f"Wrote {startup.pth_file()}. The shim is on in every new Python of this environment.")
    return 0


def _disable(args: argparse.Namespace) -> int:
    existed = startup.pth_file().exists()
    startup.pth_file().unlink(missing_ok=True)
    print(f"Removed {startup.pth_file()}." if existed else "It was not enabled.")
    return 0
