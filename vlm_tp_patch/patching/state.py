"""Works out a patch's state in this process."""

from __future__ import annotations

import sys

from .edits import Edits
from .modules import NEWEST_TESTED, registered_classes, release, source_path, target_of
from .patch import NOT_NEEDED, PENDING, UNSUPPORTED, Patch


class Attempt:
    """The edits and state of a patch that has been applied or given up. A patch without one may still be applied."""

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        self.state, self.reason = PENDING, "it is being applied"


def before_attempt(patch: Patch) -> tuple[str, str]:
    """Return the state of a patch that has not been applied yet, and the reason."""
    if source_path("vllm") is None:
        return PENDING, "vLLM is not installed"
    target = target_of(patch)
    if target is not None and (not patch.waits_for or source_path(patch.waits_for)):
        awaited = patch.waits_for if patch.waits_for and target in sys.modules else target
        return PENDING, f"{awaited} is not imported yet"
    missing = patch.waits_for if target else patch.targets[0]
    if not patch.absent:
        return UNSUPPORTED, f"vLLM has no {missing}"
    if patch.moved_if in registered_classes():
        return UNSUPPORTED, f"vLLM has {patch.moved_if}, but no {missing}"
    return when_absent(patch, patch.absent)


def when_absent(patch: Patch, reason: str) -> tuple[str, str]:
    """Return the state of a patch whose code was not found. A later release must have what the newest tested has."""
    if patch.removed or release() < NEWEST_TESTED:
        return NOT_NEEDED, reason
    return UNSUPPORTED, "what it patches in vLLM {}.{} was not found, and may have moved".format(*NEWEST_TESTED)
