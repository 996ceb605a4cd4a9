"""Names the layer that vLLM could not build and the count at fault, from the frames of the error's traceback."""

from __future__ import annotations

import functools
import linecache
import re
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn

NOT_DIVISIBLE = re.compile(r"(\d+) is not divisible by (\d+)")
SHAPE_ERRORS = AssertionError, ValueError, NotImplementedError  # what vLLM's layers raise about their sizes
Frames = list[tuple[FrameType, int]]


def is_in_a_constructor(error: BaseException) -> bool:
    return any(map(_constructor_frames, _chain(error)))


def locate(error: BaseException, size: int) -> str:
    """Return why the model could not be built at TP=`size`, with the layer and the count if the frames show them."""
    text = " ".join(str(error).split())
    origin = next(filter(_constructor_frames, _chain(error)), None)
    if origin is None:
        return text
    frames = _constructor_frames(origin)
    statement = " ".join(_statement(frames[-1][0].f_code.co_filename, frames[-1][1]).split())
    counts = _indivisible(frames[-1][0], statement, text, size)
    if not counts:
        return f"{_layer(frames)}: {text or statement}"
    name, count = counts[0]
    sources = [source for source in _config_counts(frames, count, size) if source != f"{name}={count}"]
    in_config = f" (its config has {' and '.join(sources)})" if sources else ""
    return f"TP={size} does not divide {name}={count} in {_layer(frames)}{in_config}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _constructor_frames(error: BaseException) -> Frames:
    """Return the frames of the modules that were being built, with their line numbers, from the outermost in."""
    return [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
    ]


def _modules(frames: Frames) -> list[nn.Module]:
    return list({id(frame.f_locals["self"]): frame.f_locals["self"] for frame, _ in frames}.values())


def _layer(frames: Frames) -> str:
    """Name the innermost module by its path and class. Older models pass no paths down, so its parent stands in."""
    *outer, module = _modules(frames)
    paths = [frame.f_locals.get("prefix") for frame, _ in frames if frame.f_locals["self"] is module]
    if path := next((path for path in paths if path and isinstance(path, str)), None):
        return f"{path} ({type(module).__name__})"
    parents = [(frame, line) for frame, line in frames if frame.f_locals["self"] is not module]
    return f"the {type(module).__name__} of {_layer(parents)}" if outer else type(module).__name__


def _indivisible(frame: FrameType, statement: str, text: str, size: int) -> list[tuple[str, int]]:
    """Return the counts that the failing statement found `size` not to divide, with their names in the source."""
    names = re.findall(r"[a-z_][\w.]*", statement)
    counts = [(name.removeprefix("self."), n) for name in names for n in _integers(frame, name) if n % size]
    if (stated := NOT_DIVISIBLE.fullmatch(text)) and int(stated[2]) == size:
        return [(name, n) for name, n in counts if n == int(stated[1])] or [("size", int(stated[1]))]
    return counts if statement.startswith("assert") and "%" in statement else []  # others have their own message


def _statement(file: str, line: int) -> str:
    """Return a line of source, and those that continue it."""
    text = ""
    for more in linecache.getlines(file)[line - 1 :]:
        text += more
        if text.count("(") <= text.count(")"):
            break
    return text


def _integers(frame: FrameType, name: str) -> list[int]:
    first, *attributes = name.split(".")
    value = functools.reduce(lambda owner, part: getattr(owner, part, None), attributes, frame.f_locals.get(first))
    return [each for each in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(each, int)]


def _config_counts(frames: Frames, count: int, size: int) -> list[str]:
    """Return the entries behind `count` in the layer's config: those equal to it, or else the heads that it holds."""
    from transformers import PretrainedConfig

    values = (value for frame, _ in reversed(frames) for value in frame.f_locals.values())
    config: dict[str, Any] = next((value.to_dict() for value in values if isinstance(value, PretrainedConfig)), {})
    entries = {
        name: n for name, n in _flatten(config) if re.search("head|group|intermediate|vocab|inner|ffn|mlp", name)
    }
    heads = {n for module in _modules(frames)[-2:] for name, n in vars(module).items() if _is_head_count(name, n)}
    equal = [name for name, n in entries.items() if n == count]
    factors = [name for name, n in entries.items() if _is_head_count(name, n) and n in heads and not count % n]
    return [f"{name}={entries[name]}" for name in equal or factors if entries[name] % size]


def _is_head_count(name: str, value: Any) -> bool:
    return isinstance(value, int) and value > 1 and bool(re.search("heads?$", name))


def _flatten(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{path}{name}.")
        elif isinstance(value, int):
            yield f"{path}{name}", value
