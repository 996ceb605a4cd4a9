"""Applies the declared patches as their targets are imported, and keeps their states."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import wrapt

from .. import settings
from ..observe.log import log
from .edits import Edits
from .patch import (
    APPLIED,
    FAILED,
    NOT_NEEDED,
    PENDING,
    SKIPPED,
    UNSUPPORTED,
    NotNeeded,
    Patch,
    Status,
    StrictError,
    Unsupported,
)


def source_path(module: str) -> str | None:
    """Where a module's source is, found without importing it or its parents."""
    package, *rest = module.split(".")
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        base = os.path.join(root, *rest)
        for path in (os.path.join(base, "__init__.py"), base + ".py"):
            if os.path.isfile(path):
                return path
    return None


def source_of(module: str) -> str:
    """A module's text, or nothing if it does not exist."""
    path = source_path(module)
    if path is None:
        return ""
    with open(path, encoding="utf-8") as file:
        return file.read()


def target_of(patch: Patch) -> str | None:
    return next((name for name in patch.targets if source_path(name)), None)


class Registry:
    """No lock is held while patch code or an import runs, so importing threads can't deadlock here."""

    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.settings = settings.Settings(enabled=False)
        self.installed = False
        self._lock = threading.Lock()
        self._waiting: set[str] = set()  # modules that have a hook registered
        self._edits: dict[str, Edits] = {}
        self._specs: dict[str, Any] = {}  # a reload gives a module a new spec
        self._states: dict[str, tuple[str, str]] = {}
        self._notes: dict[str, list[str]] = {}

    def declare(self, patches: Iterable[Patch]) -> None:
        self.patches = {patch.name: patch for patch in patches}

    def install(self) -> None:
        try:
            wanted = settings.read(self.patches)
        except settings.SettingError:
            # Python only prints an error raised by sitecustomize or a .pth file, so refuse vLLM as well.
            wrapt.register_post_import_hook(lambda _: settings.read(self.patches), "vllm")
            raise
        if wanted.skip != self.settings.skip or not wanted.enabled:
            self.uninstall()
        self.settings, self.installed = wanted, wanted.enabled
        if not wanted.enabled:
            return
        for target in dict.fromkeys(name for patch in self.patches.values() for name in patch.targets):
            if target in sys.modules:
                self._imported(importlib.import_module(target))  # waits for a thread that is importing it
            elif target not in self._waiting:
                self._waiting.add(target)
                wrapt.register_post_import_hook(self._imported, target)

    def uninstall(self) -> None:
        self.installed = False
        for name in reversed(list(self._edits)):
            self._forget(name)
        self._states.clear()
        self._notes.clear()

    def refresh(self) -> None:
        """Patch again whatever has been reloaded."""
        for name, spec in list(self._specs.items()):
            module = sys.modules.get(spec.name)
            if module is not None and module.__spec__ is not spec:
                self._forget(name)
                self._imported(module)

    def status(self) -> list[Status]:
        self.refresh()
        records = []
        for name in dict.fromkeys([*self.patches, *self._notes]):
            state, reason = self._state(name)
            records.append(Status(name, state, "; ".join(self._notes.get(name, ())) or reason))
        return records

    def state(self, name: str) -> str:
        return self._state(name)[0]

    def note(self, name: str, text: str, warn: bool = False) -> None:
        """Log what a patch did to a model, and keep it for `status`."""
        (log().warning if warn else log().info)("%s", text)
        if text not in self._notes.setdefault(name, []):
            self._notes[name].append(text)

    def give_up(self, name: str, state: str, reason: str) -> None:
        """Roll a patch back. Warns, or raises if the user asked for strictness."""
        self._edits.setdefault(name, Edits()).undo()  # a pending patch now never applies
        self._states[name] = (state, reason)
        self._notes.pop(name, None)
        self.enforce()
        log().warning("patch %s is %s, so vLLM runs without it: %s", name, state, reason)

    def enforce(self) -> None:
        for name, (state, reason) in list(self._states.items()):
            if self.settings.strict and state in (FAILED, UNSUPPORTED):
                raise StrictError(f"{settings.STRICT} is on and patch {name} is {state}: {reason}")

    def _state(self, name: str) -> tuple[str, str]:
        patch = self.patches.get(name)
        if patch is None:
            return APPLIED, ""
        if not self.installed:
            return SKIPPED, "uninstall() was called" if self.settings.enabled else f"{settings.SWITCH}=0"
        if name in self.settings.skip:
            return SKIPPED, f"named in {settings.SKIP}"
        if name in self._states:
            return self._states[name]
        if source_path("vllm") is None:
            return PENDING, "vLLM is not installed"
        target = target_of(patch)
        if target is not None:
            return PENDING, f"{target} is not imported yet"
        return (NOT_NEEDED, patch.absent) if patch.absent else (UNSUPPORTED, f"vLLM has no {patch.targets[0]}")

    def _forget(self, name: str) -> None:
        self._edits.pop(name).undo()
        self._specs.pop(name, None)
        self._states.pop(name, None)

    def _imported(self, module: ModuleType) -> None:
        self._waiting.discard(module.__name__)
        for patch in self.patches.values():
            if module.__name__ in patch.targets and patch.name not in self.settings.skip:
                if self.installed and target_of(patch) == module.__name__:
                    self._apply(patch, module)

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        with self._lock:
            if patch.name in self._edits:
                return
            edits = self._edits[patch.name] = Edits()
        self._specs[patch.name] = module.__spec__
        try:
            home, _, function = patch.fix.partition(":")
            getattr(importlib.import_module(home), function)(module, edits)
        except NotNeeded as reason:
            edits.undo()
            self._states[patch.name] = (NOT_NEEDED, str(reason))
        except Unsupported as reason:
            self.give_up(patch.name, UNSUPPORTED, str(reason))
        except Exception as error:
            self.give_up(patch.name, FAILED, f"{type(error).__name__}: {error}")
        else:
            self._states[patch.name] = (APPLIED, patch.remedy)


registry = Registry()
