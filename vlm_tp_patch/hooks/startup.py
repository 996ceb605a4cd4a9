"""Switching on without a change to the user's code: for one command, or for a whole environment."""

from __future__ import annotations

import os
import signal
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

BOOT = Path(__file__).parent / "boot"
# The name sorts after the .pth files that put editable installs on the path.
PTH_NAME = "zz_vlm_tp_patch.pth"
PTH_LINE = 'import importlib.util; importlib.util.find_spec("vlm_tp_patch") and __import__("vlm_tp_patch")\n'


def run(command: Sequence[str]) -> NoReturn:
    """Become `command`, so that its signals and exit code are its own."""
    path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), {**os.environ, "PYTHONPATH": path})


def pth_file() -> Path:
    return Path(sysconfig.get_path("purelib")) / PTH_NAME
