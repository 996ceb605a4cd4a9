"""Switching on without a change to the user's code: for one command, or for a whole environment."""

from __future__ import annotations

import csv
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
    """Replace this process by `command` with the shim on, so that signals and the exit code are the command's."""
    path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), {**os.environ, "PYTHONPATH": path})


def pth_file() -> Path:
    return Path(sysconfig.get_path("purelib")) / PTH_NAME


def enable() -> bool:
    """Write the .pth file. Return whether uninstalling the package will remove it again."""
    is_listed = _list_as_installed(True)
    pth_file().write_text(PTH_LINE)
    return is_listed


def disable() -> None:
    pth_file().unlink(missing_ok=True)
    _list_as_installed(False)


def _list_as_installed(is_listed: bool) -> bool:
    """Keep the .pth file in the package's RECORD, so that uninstalling removes it and a new install starts off.

    Return False if the package is installed elsewhere, such as below a venv: pip removes nothing outside its own site.
    """
    records = list(pth_file().parent.glob("vlm_tp_patch-*.dist-info/RECORD"))
    for record in records:
        rows = list(csv.reader(record.read_text(encoding="utf-8").splitlines()))
        wanted = [row for row in rows if row[:1] != [PTH_NAME]] + [[PTH_NAME, "", ""]] * is_listed
        if wanted != rows:
            with record.open("w", encoding="utf-8", newline="") as out:
                csv.writer(out).writerows(wanted)
    return bool(records)
