"""A patch's declaration, its states, and the exceptions that lead to them."""

from __future__ import annotations

from typing import NamedTuple

PENDING, APPLIED, NOT_NEEDED = "pending", "applied", "not-needed"
SKIPPED, UNSUPPORTED, FAILED = "skipped", "unsupported", "failed"


class Patch(NamedTuple):
    name: str
    targets: tuple[str, ...]  # where releases keep the code; the first module that exists is patched
    fix: str  # "module:function", called with the target and an Edits; may raise NotNeeded or UnsupportedTarget
    fault: str
    remedy: str
    needed_if: str = "always"
    absent: str = ""  # why it is not needed when no target exists; without this, that is `unsupported`
    moved_if: str = ""  # a model class: if vLLM registers it though no target exists, the target has moved
    removed: bool = False  # the newest tested release lacks the target too, so later ones may as well
    waits_for: str = ""  # another module that `fix` looks at; importing it from `fix` could be circular


class Status(NamedTuple):
    name: str
    state: str
    reason: str


class NotNeeded(Exception):
    """The installed code does not have the fault."""


class Absent(NotNeeded):
    """The code to patch was not found: the release is too old to have it, or so new that it has moved."""


class UnsupportedTarget(Exception):
    """The installed code is not what the patch knows."""


class StrictError(RuntimeError):
    """A patch could not be applied or has failed, and VLM_TP_PATCH_STRICT is on."""
