"""The model and the TP size of `plan`, `verify` and `bench`, wherever on the command line they are given."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from . import serve_line, values

T = TypeVar("T")


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add the positional model to a command that has --model and --tp, and make a --tp that is left out show."""
    where = "a name or a folder; or give --model, or a `vllm serve` line after `--`"
    parser.add_argument("positional_model", type=values.model, nargs="?", metavar="MODEL", help=where)
    parser.set_defaults(default_tp=parser.get_default("tp"), tp=None)


def resolve(args: argparse.Namespace, several_sizes: bool) -> None:
    """Set `args.model` and `args.tp`, leave vLLM's other arguments in `args.rest`, and export the line's variables."""
    line = serve_line.read(args.rest)
    os.environ.update(line.variables)
    own = [name for name in (args.positional_model, args.model) if name]
    if line.has_command and not (own or line.models) and any(not word.startswith("-") for word in line.rest):
        line.models += _pop_model(line.rest)

    models = own + [_checked(values.model, name, "the model") for name in line.models]
    if len({os.path.realpath(name) if os.path.isdir(name) else name for name in models}) > 1:
        raise ValueError(f"different models are given: {' and '.join(dict.fromkeys(models))}")

    sizes = [[_checked(values.positive, size, serve_line.SIZE)] for size in line.sizes]
    if args.tp is not None:
        sizes.insert(0, args.tp if several_sizes else [args.tp])
    if len(different := dict.fromkeys(" ".join(map(str, size)) for size in sizes)) > 1:
        raise ValueError(f"different TP sizes are given: {' and '.join(different)}")
    if line.has_command and not sizes:
        sizes = [[1]]  # what that line would run

    args.model, args.rest = next(iter(models), None), line.rest
    args.tp = args.default_tp if not sizes else sizes[0] if several_sizes else sizes[0][0]


def _checked(kind: Callable[[str], T], value: str, name: str) -> T:
    try:
        return kind(value)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{name} after `--`: {error}") from None


def _pop_model(words: list[str]) -> list[str]:
    """Remove and return a model that stands among the options, as in `vllm serve --port 8000 MODEL`."""
    from ..harness import engine_options, process
    from .long_runs import begin

    begin("vllm")
    index = process.value_of(engine_options.model_position, words)
    return [] if index is None else [words.pop(index)]
