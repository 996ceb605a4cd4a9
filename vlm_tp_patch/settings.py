"""The environment variables, each declared once, as a field of `Settings`.

What is sent to workers, compared among ranks, put into cache keys and shown by `status` follows from these fields.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

SWITCH, MODE, SKIP, STRICT = "VLM_TP_PATCH", "VLM_TP_PATCH_MODE", "VLM_TP_PATCH_SKIP", "VLM_TP_PATCH_STRICT"
THREADS = "VLM_TP_PATCH_THREADS"
MODES = ("auto", "data", "weights")
_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


class SettingError(ValueError):
    """An environment variable has an invalid value."""


def _one_of(valid: tuple[str, ...], text: str) -> str:
    if text not in valid:
        raise ValueError(f"Use one of: {', '.join(valid)}")
    return text


def _flag(text: str) -> bool:
    return _one_of(_TRUE + _FALSE, text) in _TRUE


def _count(text: str) -> int | None:
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= 256):
        raise ValueError("Use auto, or a number of threads from 1 to 256")
    return None if text == "auto" else int(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(sorted({name.strip().replace("_", "-") for name in text.split(",")} - {""}))


def _setting(variable: str, parse: Callable[[str], Any], default: Any, **traits: bool) -> Any:
    """Declare a field. `parse` gets the value stripped and in lower case, and raises ValueError with advice."""
    return field(default=default, metadata={"variable": variable, "parse": parse, **traits})


@dataclass(frozen=True)
class Settings:
    enabled: bool = _setting(SWITCH, _flag, default=True)
    mode: str = _setting(MODE, partial(_one_of, MODES), default="auto", shapes_model=True)
    skip: tuple[str, ...] = _setting(SKIP, _names, default=(), shapes_model=True)
    strict: bool = _setting(STRICT, _flag, default=False)
    threads: int | None = _setting(THREADS, _count, default=None, per_machine=True)

    def facts(self) -> dict[str, str]:
        """Return each variable's value in its canonical spelling."""
        return {setting.metadata["variable"]: _format(getattr(self, setting.name)) for setting in fields(self)}

    def model_facts(self) -> dict[str, str]:
        """Return the values that change what a model computes, and so belong in cache keys."""
        return {name: value for name, value in self.facts().items() if name in _variables_with("shapes_model")}

    def rank_facts(self) -> dict[str, str]:
        """Return the values on which all ranks must agree."""
        return {name: value for name, value in self.facts().items() if name not in _variables_with("per_machine")}


def _variables_with(trait: str) -> set[str]:
    return {setting.metadata["variable"] for setting in fields(Settings) if setting.metadata.get(trait)}


def read(patch_names: Iterable[str]) -> Settings:
    """Parse the environment. Raise SettingError for an invalid value or an unknown patch name."""
    values = {}
    for setting in fields(Settings):
        variable = setting.metadata["variable"]
        if is_set(variable):
            try:
                values[setting.name] = setting.metadata["parse"](os.environ[variable].strip().lower())
            except ValueError as advice:
                raise SettingError(f"{variable}={os.environ[variable]!r} is not valid. {advice}") from None
        if values.get("enabled") is False:  # switching off works whatever the other variables hold
            break
    chosen = Settings(**values)
    _check_patch_names(chosen.skip, list(patch_names))
    return chosen


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def is_asked_for() -> bool:
    """Return whether the switch is set, and to a value that means on."""
    return os.environ.get(SWITCH, "").strip().lower() in _TRUE


def unknown_variables() -> set[str]:
    return {name for name in os.environ if name.upper().startswith(SWITCH)} - set(Settings().facts())


def nearest(name: str, known: Iterable[str] = ()) -> str:
    """Return the closest match to `name` among the `known` names, which default to the variables."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known or Settings().facts()}
    return by_lower_case[difflib.get_close_matches(name.lower(), by_lower_case, 1, 0)[0]]


def for_workers() -> dict[str, str]:
    """Return the variables that are set here, without the switch: unpickling them is what switches a worker on."""
    return {name: os.environ[name] for name in Settings().facts() if name != SWITCH and is_set(name)}


def _format(value: Any) -> str:
    if value is None:
        return "auto"
    if isinstance(value, tuple):
        return ",".join(value) or "nothing"
    return str(int(value) if isinstance(value, bool) else value)


def _check_patch_names(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            meant = nearest(name, known)
            raise SettingError(f"{SKIP} names no patch {name!r}. Did you mean {meant!r}? Valid: {', '.join(known)}")
