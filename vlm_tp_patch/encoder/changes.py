"""Changes to a model are planned as data, and made only once all ranks have a plan."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple


class Change(NamedTuple):
    owner: Any
    attribute: str
    value: Any


def make(changes: Iterable[Change]) -> None:
    for change in changes:
        setattr(*change)


def undo(changes: Iterable[Change]) -> None:
    """Remove overrides of methods from their instances, so that the classes' own run again."""
    for owner, attribute, _ in changes:
        vars(owner).pop(attribute, None)
