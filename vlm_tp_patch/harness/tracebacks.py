"""Reads the Python tracebacks in a log that several of vLLM's processes have written to."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

START = "Traceback (most recent call last):"
LINKS = {"The above exception was the direct cause": "caused by", "During handling of the above": "while handling"}
COLOR = re.compile(r"\x1b\[[\d;]*m")
# The process's name, torch's rank, the logger's fields, and the margin of an exception group. Each may be absent.
HEADER = re.compile(
    r"(?:\([^()]*pid=\d+[^()]*\) ?)*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ \[?\S+:\d+\] ?)?(?: +\| )?"
)
EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(\w+(?:: .*|:?$))")
FRAME = re.compile(r'  File "(?:.*/)?(.*)", line (\d+)')
# What follows an exception's message on standard error, and is no part of it.
OTHER_OUTPUT = re.compile(r"Process \S+:$|Exception (?:ignored|in) |\S+:\d+: \w*Warning|\[?[IWE]\d{4} |INFO: |\s*\+-")


class Line(NamedTuple):
    header: str  # the same for all lines of one log record
    level: str  # empty for output that bypassed the logger
    text: str

    @property
    def process(self) -> list[str]:
        return re.findall(r"pid=(\d+)", self.header)


@dataclass
class Traceback:
    """One exception, with those that led to it."""

    position: int  # the index of its first line
    level: str
    intro: str  # the line before it, such as "WorkerProc failed to start."
    link: str = ""  # how it is chained to `earlier`
    earlier: Traceback | None = None
    place: str = ""  # of the innermost frame
    statement: str = ""
    lines: list[str] = field(default_factory=list)  # "Type: message"

    @property
    def message(self) -> str:
        return "\n".join(self.lines).strip()


def lines_of(log: str) -> list[Line]:
    found = []
    for line in COLOR.sub("", log).splitlines():
        header = HEADER.match(line)
        assert header
        found.append(Line(header[0].strip(), header["level"] or "", line[header.end() :]))
    return found


def find(lines: list[Line]) -> list[Traceback]:
    """Return the last exception of each chain, in the log's order. The lines of different processes may alternate."""
    streams: dict[str, list[tuple[int, Line]]] = {}
    for position, line in enumerate(lines):
        streams.setdefault(line.header, []).append((position, line))
    found = [each for stream in streams.values() for each in list(_in_stream(stream)) if each.lines]
    chained = {id(each.earlier) for each in found}
    return sorted((each for each in found if id(each) not in chained), key=lambda each: each.position)


def _in_stream(stream: list[tuple[int, Line]]) -> Iterator[Traceback]:
    current, is_open, link, previous, last_position = None, False, "", "", 0
    for position, (_, level, text) in stream:
        if text.endswith(START):
            if link and current:
                current = Traceback(current.position, level, current.intro, link, current)
            else:
                current = Traceback(position, level, text.removesuffix(START).strip() or previous)
            is_open, link = True, ""
            yield current
        elif found := next((name for start, name in LINKS.items() if text.startswith(start)), ""):
            is_open, link = False, found
        elif current and is_open and not current.lines:
            _read_frame(current, text)
        elif current and is_open:
            has_paragraphs = level or current.lines[0].startswith("ValidationError")
            is_next = level or position == last_position + 1
            is_open = bool(is_next and (text or has_paragraphs) and not OTHER_OUTPUT.match(text))
            current.lines += [text] * is_open
        previous, last_position = text, position


def _read_frame(traceback: Traceback, text: str) -> None:
    if frame := FRAME.match(text):
        traceback.place, traceback.statement = f"{frame[1]}:{frame[2]}", ""
    elif text.startswith("    "):
        traceback.statement = traceback.statement or text.strip()
    elif exception := EXCEPTION.match(text):
        traceback.lines.append(exception[1])
