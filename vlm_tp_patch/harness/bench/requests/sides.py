"""The sides of a comparison: stock, patched, stock with other settings, or servers that are already running."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .... import settings

STOCK, PATCHED, BEST_FLAGS = "stock", "patched", "best-flags"
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Side(NamedTuple):
    name: str
    words: Sequence[str] = ()  # for vLLM, after those that all sides share
    env: Mapping[str, str] = {}
    has_best_flags: bool = False
    notes: Sequence[str] = ()  # the best flags that are left out, and why
    url: str = ""  # of a server that is already running

    def describe(self) -> str:
        """Return what sets this side apart from stock, as for a shell, but without secrets."""
        variables = [f"{name}={value}" for name, value in self.env.items() if (name, value) != (settings.SWITCH, "0")]
        text = shlex.join([*variables, *self.words])
        return re.sub(r"(?i)((?:^| )'?\S*(?:key|token|secret|password)[= ])\S+", r"\1...", text)


def own_sides(against: Sequence[str]) -> list[Side]:
    """Return stock, patched, and a peer for each `--against`."""
    sides = [Side(STOCK, env={settings.SWITCH: "0"}), Side(PATCHED, env={settings.SWITCH: "1"})]
    for number, line in enumerate(against, 1):
        side = _peer(line, "against" if len(against) == 1 else f"against-{number}")
        is_the_preset = side.has_best_flags and not side.describe() and all(s.name != BEST_FLAGS for s in sides)
        sides.append(side._replace(name=BEST_FLAGS) if is_the_preset else side)
    return sides


def _peer(line: str, name: str) -> Side:
    """Read `[VAR=value ...] [best-flags | stock] [vLLM's arguments]`."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ValueError(f"--against can't be split into words: {error}") from None
    env, has_best_flags = {settings.SWITCH: "0"}, False
    while words and not words[0].startswith("-"):
        word = words.pop(0)
        if variable := VARIABLE.fullmatch(word):
            env[variable[1]] = variable[2]
        elif word == BEST_FLAGS:
            has_best_flags = True
        elif word != STOCK:
            raise ValueError(f"--against takes VAR=value, {BEST_FLAGS}, {STOCK} and vLLM's options, but not {word!r}")
    return Side(name, words, env, has_best_flags)
