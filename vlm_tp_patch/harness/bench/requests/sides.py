"""The sides of a comparison: stock, patched, stock with other settings, or servers that are already running."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .... import settings
from ...environment import ASSIGNMENT

STOCK, PATCHED, BEST_FLAGS = "stock", "patched", "best-flags"
SECRET = r"(?i:key|token(?![si])|secret|password|credential)"  # in the name of a variable, an option or a field


class Side(NamedTuple):
    name: str  # or the URL of a server that is already running
    words: Sequence[str] = ()  # for vLLM, after those that all sides share
    env: Mapping[str, str] = {}
    has_best_flags: bool = False
    notes: Sequence[str] = ()  # the best flags that are left out, and why

    def describe(self) -> str:
        """Return what sets this side apart from stock, as for a shell, but without secrets."""
        variables = [f"{name}={value}" for name, value in self.env.items() if (name, value) != (settings.SWITCH, "0")]
        return shlex.join(_without_secrets([*variables, *self.words]))


def _without_secrets(words: Sequence[str]) -> Iterator[str]:
    follows_a_secret_option = False
    for word in words:
        name, equals, _ = word.partition("=")
        is_secret = bool(re.fullmatch(r"[\w.-]+", name) and re.search(SECRET, name))
        if word.startswith("-"):
            follows_a_secret_option = is_secret and not equals
        elif follows_a_secret_option:
            word = "..."
        word = f"{name}=..." if is_secret and equals else re.sub(r"(?<=://)[^/\s]*@", "...@", word)
        yield re.sub(rf'("[^"]*{SECRET}[^"]*"\s*:\s*)"[^"]*"', r'\1"..."', word)


def own_sides(against: Sequence[str]) -> list[Side]:
    """Return stock, patched, and a peer for each `--against`."""
    sides = [Side(STOCK, env={settings.SWITCH: "0"}), Side(PATCHED, env={settings.SWITCH: "1"})]
    for number, line in enumerate(against, 1):
        side = _peer(line, "peer" if len(against) == 1 else f"peer-{number}")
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
        if variable := ASSIGNMENT.fullmatch(word):
            env[variable[1]] = variable[2]
        elif word == BEST_FLAGS:
            has_best_flags = True
        elif word != STOCK:
            raise ValueError(f"--against takes VAR=value, {BEST_FLAGS}, {STOCK} and vLLM's options, but not {word!r}")
    return Side(name, words, env, has_best_flags)
