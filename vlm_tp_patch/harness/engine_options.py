"""Reads the arguments after `--`. It imports vLLM, so it runs in a process of the harness."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Return the engine arguments that `words` set, as vLLM's own parser reads them."""
    from vllm.engine import arg_utils

    def refuse(message: str) -> None:
        raise ValueError(f"vLLM's engine does not take these arguments: {message}")

    if not words:
        return {}
    parser = arg_utils.EngineArgs.add_cli_args(getattr(arg_utils, "FlexibleArgumentParser", argparse.ArgumentParser)())
    parser.error = refuse
    defaults, given = vars(parser.parse_args([])), vars(parser.parse_args(list(words)))
    chosen = {name: value for name, value in given.items() if value != defaults[name]}
    if "tensor_parallel_size" in chosen or "model" in chosen:
        raise ValueError("give the model and --tp before `--`")
    return chosen


def refusal_text(error: BaseException) -> str:
    """Return why vLLM refused a configuration. pydantic buries that sentence among its input and links."""
    found = getattr(error, "errors", None)
    text = "; ".join(each["msg"].removeprefix("Value error, ") for each in found()) if callable(found) else str(error)
    return " ".join(text.split()) or type(error).__name__
