"""`vlm-tp-patch run`, `enable` and `disable`."""

from __future__ import annotations

import argparse
import sys

from ..patching import startup


def run(args: argparse.Namespace) -> int:
    if not args.rest:
        raise ValueError("usage: vlm-tp-patch run -- COMMAND [ARGUMENT ...]")
    try:
        startup.run(args.rest)
    except OSError as error:
        print(f"vlm-tp-patch: can't run {args.rest[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def enable(args: argparse.Namespace) -> int:
    end = "it is uninstalled or upgraded" if startup.enable() else "`disable`: the package is installed elsewhere"
    print(f"Wrote {startup.pth_file()}. The shim is on in every new Python here, until {end}.")
    return 0


def disable(args: argparse.Namespace) -> int:
    existed = startup.pth_file().exists()
    startup.disable()
    print(f"Removed {startup.pth_file()}." if existed else "It was not enabled.")
    return 0
