"""Calls back when watched modules have been imported."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt


class ImportWatcher:
    def __init__(self, on_import: Callable[[str], None]) -> None:
        self._on_import = on_import
        self._waiting: set[str] = set()  # wrapt can't take a hook back, so each module gets only one
        self._imported: set[str] = set()

    def watch(self, name: str) -> None:
        """Call `on_import(name)` once the module has run: at once, if it already has."""
        if name in sys.modules:
            importlib.import_module(name)  # waits for a thread that is importing it
            self._arrived(name)
        elif name not in self._waiting:
            self._waiting.add(name)
            wrapt.register_post_import_hook(lambda _: self._arrived(name), name)

    def imported(self, name: str) -> ModuleType | None:
        """Return a watched module if its import has finished. `sys.modules` also holds those that are halfway."""
        return sys.modules.get(name) if name in self._imported else None

    def _arrived(self, name: str) -> None:
        self._waiting.discard(name)
        self._imported.add(name)
        self._on_import(name)
