"""The exit codes and the start-up of `plan`, `verify` and `bench`."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable

from ..patching.modules import source_path

OK, REGRESSION, CANNOT_RUN = 0, 1, 2


def begin(*packages: str) -> Callable[[str], None]:
    """Check that `packages` are installed, and return a function that reports progress."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, lambda *_: sys.exit(CANNOT_RUN))  # unwinds, which ends the child processes
    for package in packages:
        if source_path(package) is None:
            raise ValueError(f"{package} is not installed; run this command in the environment that has your vLLM")
    start = time.monotonic()
    return lambda text: print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)
