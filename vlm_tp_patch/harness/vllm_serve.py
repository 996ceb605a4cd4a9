"""Runs `vllm serve` in this process, with the arguments that the CPU stand-in needs if that is on."""

from __future__ import annotations

import importlib.metadata
import json
import sys
from collections.abc import Sequence
from typing import Any

from . import runners


def serve(model: str, words: Sequence[str]) -> None:
    defaults = [_option(name, value) for name, value in runners.engine_defaults().items()]
    sys.argv = ["vllm", "serve", model, *defaults, *words]
    next(entry for entry in importlib.metadata.distribution("vllm").entry_points if entry.name == "vllm").load()()


def _option(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")


if __name__ == "__main__":  # for `vlm-tp-patch run --cpu`
    serve(sys.argv[1], sys.argv[2:])
