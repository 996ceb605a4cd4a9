"""Applies the declared patches as their targets are imported, and tracks their states."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import wrapt

from .. import settings
from ..telemetry import events
from ..telemetry.log import log
from ..telemetry.records import GaveUp, summary_of
from .edits import Edit, Edits
from .imports import ImportWatcher
from .modules import MODELS, target_of
from .notes import Notes
from .patch import (
    APPLIED,
    FAILED,
    NOT_NEEDED,
    SKIPPED,
    UNSUPPORTED,
    Absent,
    NotNeeded,
    Patch,
    Status,
    StrictError,
    UnsupportedTarget,
)
from .state import Attempt, before_attempt, when_absent

# A target that has moved is never imported, so it is looked for when these are: vLLM, and its list of models.
_LANDMARKS = ("vllm", MODELS)


class Registry:
    """This process's patches. It takes no lock, so threads that hold Python's import locks can't deadlock here."""

    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.settings = settings.Settings(enabled=False)
        self.installed = False
        self._attempts: dict[str, Attempt] = {}
        self._undo_log: list[Edit] = []
        self.lasting = Edits("start-up", self._undo_log)  # edits that only `uninstall` undoes, and no rollback
        self.notes = Notes()
        self._warned_of: set[str] = set()
        self._imports = ImportWatcher(self._on_import)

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
        if wanted.enabled:
            for name in settings.unknown_variables() - self._warned_of:
                self._warned_of.add(name)
                log().warning(
                    "%s is not a variable of ours, and is ignored. Did you mean %s?", name, settings.nearest(name)
                )
            modules = [name for patch in self.patches.values() for name in (*patch.targets, patch.waits_for) if name]
            for name in dict.fromkeys([*modules, *_LANDMARKS]):
                self._imports.watch(name)

    def uninstall(self) -> None:
        self.installed = False
        while self._attempts:
            self._attempts.popitem()[1].edits.undo()
        self.lasting.undo()
        self.lasting = Edits("start-up", self._undo_log)
        self.notes = Notes()

    def status(self) -> list[Status]:
        records = []
        for name in dict.fromkeys([*self.patches, *self.notes.names()]):
            state, reason = self._state(name)
            records.append(Status(name, state, self.notes.summary(name) or reason))
        return records

    def state(self, name: str) -> str:
        return self._state(name)[0]

    def edits(self) -> list[Edit]:
        """Return every live edit, oldest first."""
        return list(self._undo_log)

    def note(self, name: str, text: str, warn: bool = False) -> None:
        """Log what a patch did to a model, and keep it for `status`."""
        self.notes.add(name, text, warn)

    def give_up(self, name: str, state: str, reason: str) -> None:
        """Roll a patch back and warn, or raise in strict mode."""
        attempt = self._attempts.setdefault(name, Attempt(Edits(name)))  # a pending patch now never applies
        attempt.edits.undo()
        attempt.state, attempt.reason = state, reason
        self.notes.forget(name)
        self.enforce()
        log().warning("patch %s is %s, so vLLM runs without it: %s", name, state, reason)
        events.publish(GaveUp(name, state, reason))

    def fail(self, name: str, error: Exception) -> None:
        """Roll back a patch whose code has raised `error`, unless that has been done."""
        log().debug("patch %s has raised", name, exc_info=error)
        if self.state(name) != FAILED:
            self.give_up(name, FAILED, summary_of(error))
        self.enforce()

    def enforce(self) -> None:
        """Raise StrictError in strict mode if any patch is failed or unsupported."""
        for name in dict.fromkeys([*self._attempts, *self.patches]) if self.settings.strict else ():
            state, reason = self._state(name)
            if state in (FAILED, UNSUPPORTED):
                raise StrictError(f"{settings.STRICT} is on and patch {name} is {state}: {reason}")

    def _state(self, name: str) -> tuple[str, str]:
        patch, attempt = self.patches.get(name), self._attempts.get(name)
        if patch is None:
            return APPLIED, ""
        if not self.installed:
            return SKIPPED, "uninstall() was called" if self.settings.enabled else f"{settings.SWITCH}=0"
        if name in self.settings.skip:
            return SKIPPED, f"named in {settings.SKIP}"
        return (attempt.state, attempt.reason) if attempt else before_attempt(patch)

    def _on_import(self, module: str) -> None:
        for name, patch in self.patches.items():
            if not self.installed or name in self.settings.skip or name in self._attempts:
                continue
            if module in (*patch.targets, patch.waits_for):
                self._apply_if_ready(patch)
            if module in _LANDMARKS and name not in self._attempts:
                state, reason = before_attempt(patch)
                if state == UNSUPPORTED:
                    self.give_up(name, state, reason)

    def _apply_if_ready(self, patch: Patch) -> None:
        """Apply the patch, if the modules that it needs have been imported."""
        from pkgutil import resolve_name  # here, to keep `import vlm_tp_patch` quick

        target = self._imports.imported(target_of(patch) or "")
        if target is None or (patch.waits_for and not self._imports.imported(patch.waits_for)):
            return
        attempt = Attempt(Edits(patch.name, self._undo_log, partial(self.fail, patch.name)))
        if self._attempts.setdefault(patch.name, attempt) is not attempt:  # atomic, so only one thread goes on
            return
        try:
            resolve_name(patch.fix)(target, attempt.edits)
        except NotNeeded as reason:
            state, text = when_absent(patch, str(reason)) if isinstance(reason, Absent) else (NOT_NEEDED, str(reason))
            if state == UNSUPPORTED:
                return self.give_up(patch.name, state, text)
            attempt.edits.undo()
            attempt.state, attempt.reason = state, text
        except UnsupportedTarget as reason:
            self.give_up(patch.name, UNSUPPORTED, str(reason))
        except Exception as error:
            self.fail(patch.name, error)
        else:
            attempt.state, attempt.reason = APPLIED, patch.remedy


registry = Registry()
