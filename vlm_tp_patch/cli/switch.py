"""`vlm-tp-patch run`, `enable` and `disable`."""

from __future__ import annotations

import argparse
import os
import sys

from ..patching import startup


def run(args: argparse.Namespace) -> int:
    if not args.rest:
        raise ValueError("usage: vlm-tp-patch run -- COMMAND [ARGUMENT ...]")
    try:
        startup.run(_on_the_stand_in(args.rest) if args.cpu else args.rest)
    except OSError as error:
        print(f"vlm-tp-patch: can't run {args.rest[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _on_the_stand_in(command: list[str]) -> list[str]:
    """Set the CPU stand-in's variables, and return the command that serves on it."""
    from ..harness import environment
    from .long_runs import begin

    if command[:2] != ["vllm", "serve"] or len(command) < 3 or command[2].startswith("-"):
        raise ValueError("usage: vlm-tp-patch run --cpu -- vllm serve MODEL [ARGUMENT ...]")
    begin("vllm")
    os.environ.update(environment.booting(), **environment.on_the_stand_in())
    defaults = "--dtype=float32", '--override-generation-config={"temperature": 0}'
    return [sys.executable, "-m", "vlm_tp_patch.harness.vllm_serve", command[2], *defaults, *command[3:]]


def enable(args: argparse.Namespace) -> int:
    end = "it is uninstalled or upgraded" if startup.enable() else "`disable`: the package is installed elsewhere"
    print(f"Wrote {startup.pth_file()}. The shim is on in every new Python here, until {end}.")
    return 0


def disable(args: argparse.Namespace) -> int:
    existed = startup.pth_file().exists()
    startup.disable()
    print(f"Removed {startup.pth_file()}." if existed else "It was not enabled.")
    return 0
