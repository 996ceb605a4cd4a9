"""The kinds of value that options take. Each refuses a bad one before anything starts."""

from __future__ import annotations

import os
from argparse import ArgumentTypeError
from typing import Any

SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def text(value: str) -> str:
    """Refuse an empty value, which is mostly a shell variable that was not set."""
    if not value.strip():
        raise ArgumentTypeError("it is empty")
    return value


def model(value: str) -> str:
    if text(value).startswith((".", os.sep)) and not os.path.isdir(value):
        raise ArgumentTypeError(f"model folder {value} " + ("is a file" if os.path.exists(value) else "does not exist"))
    return value


def positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise ArgumentTypeError(f"{value!r} is not a positive integer")
    return int(value)


def size(value: str) -> tuple[int, int]:
    width, times, height = value.lower().partition("x")
    if not times:
        raise ArgumentTypeError(f"{value!r} is not a size such as 1280x960")
    return positive(width), positive(height)
