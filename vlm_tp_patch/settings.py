"""The environment variables."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

SWITCH, MODE, SKIP, STRICT = "VLM_TP_PATCH", "VLM_TP_PATCH_MODE", "VLM_TP_PATCH_SKIP", "VLM_TP_PATCH_STRICT"
MODES = ("auto", "data", "weights")
_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


class SettingError(ValueError):
    """A variable has a value that means nothing."""


class Settings(NamedTuple):
    enabled: bool = True
    mode: str = "auto"
    skip: tuple[str, ...] = ()
    strict: bool = False


def read(patch_names: Iterable[str]) -> Settings:
    if _choice(SWITCH, _TRUE + _FALSE) in _FALSE:
        return Settings(enabled=False)
    known = list(patch_names)
    skip = {name.strip().replace("_", "-") for name in _value(SKIP).split(",")} - {""}
    for name in sorted(skip.difference(known)):
        import difflib

        nearest = difflib.get_close_matches(name, known, 1, 0)[0]
        raise SettingError(f"{SKIP} names no patch {name!r}. Did you mean {nearest!r}? Valid: {', '.join(known)}")
    return Settings(True, _choice(MODE, MODES) or "auto", tuple(sorted(skip)), _choice(STRICT, _TRUE + _FALSE) in _TRUE)


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _choice(variable: str, valid: tuple[str, ...]) -> str:
    value = _value(variable)
    if value and value not in valid:
        raise SettingError(f"{variable}={os.environ[variable]!r} is not valid. Use one of: {', '.join(valid)}")
    return value
