"""Reads the arguments after `--`. It imports vLLM, so it runs in a process of the harness."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from ..patching.modules import source_path
from . import causes

SERVE_COMMAND = "vllm.entrypoints.cli.serve"
PLACEHOLDER = "the-model"
# The command line has read the first three, which a --config file still holds. The last matters only to a server.
LEFT_OUT = ("model", "tensor_parallel_size", "hf_token", "served_model_name")


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Return the engine arguments that `words` set, as `vllm serve` reads them. The server's own are left out."""
    from vllm.engine.arg_utils import EngineArgs

    if not words:
        return {}
    parser = _serve_parser()
    defaults, given = (_read(parser, [PLACEHOLDER, *each]) for each in ((), words))
    chosen = {name: value for name, value in given.items() if value != defaults.get(name)}
    if chosen.keys() & {"model", "tensor_parallel_size"} and "--config" not in words:
        raise ValueError("spell out --model and --tensor-parallel-size, or give them before `--`")
    fields = {field.name for field in dataclasses.fields(EngineArgs)}.difference(LEFT_OUT)
    return {name: value for name, value in chosen.items() if name in fields}


def model_position(words: Sequence[str]) -> int | None:
    """Return the index of the model among `vllm serve`'s arguments. Only its parser knows which options take values."""
    parser = _serve_parser()
    model = _read(parser, words)["model_tag"]
    for index in (index for index, word in enumerate(words) if word == model):
        if _read(parser, [*words[:index], PLACEHOLDER, *words[index + 1 :]])["model_tag"] == PLACEHOLDER:
            return index
    return None


def refusal_text(error: BaseException) -> str:
    """Return why vLLM refused a configuration, on one line. For an error without a message, that is its statement."""
    text = " ".join(causes.without_pydantic(str(error)).split())
    return text or causes.in_log("".join(traceback.format_exception(type(error), error, error.__traceback__)))


def _serve_parser() -> argparse.ArgumentParser:
    """Build the parser of the `vllm` command, with `serve` as its only subcommand."""
    from vllm.engine import arg_utils

    def refuse(message: str) -> NoReturn:
        raise ValueError(f"`vllm serve` does not take these arguments: {causes.without_values(message)}")

    parser: Any = getattr(arg_utils, "FlexibleArgumentParser", argparse.ArgumentParser)()
    commands = parser.add_subparsers()
    if source_path(SERVE_COMMAND):
        serve = importlib.import_module(SERVE_COMMAND).ServeSubcommand().subparser_init(commands)
    else:
        from vllm.entrypoints.openai.cli_args import make_arg_parser

        serve = make_arg_parser(commands.add_parser("serve"))
        serve.add_argument("model_tag")
    parser.error = serve.error = refuse
    return parser


def _read(parser: argparse.ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    return vars(parser.parse_args(["serve", *words]))
