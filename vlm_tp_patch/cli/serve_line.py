"""Takes apart the `vllm serve` line after `--`, without importing vLLM. Its other options are left to vLLM's parser."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..harness.environment import ASSIGNMENT

SIZE = "--tensor-parallel-size"


@dataclass
class ServeLine:
    has_command: bool = False  # it has the words `vllm serve`, and is not only arguments
    variables: dict[str, str] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    sizes: list[str] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # without the above, and without secrets


def read(words: Sequence[str]) -> ServeLine:
    """Split `[VAR=value ...] [vllm serve] [MODEL] [OPTION ...]`, which may also be quoted as one word."""
    line = ServeLine()
    if len(words) == 1 and "vllm serve " in words[0]:
        words = shlex.split(words[0].replace("\\\n", " "))
    left = list(words[1:] if words and words[0] == "env" else words)
    while left and (variable := ASSIGNMENT.fullmatch(left[0])):
        line.variables[variable[1]] = variable[2]
        del left[0]
    if length := _command_length(left):
        line.has_command, left = True, left[length:]
    if left and not left[0].startswith("-"):
        line.models.append(left.pop(0))
    _read_options(line, left)
    return line


def _command_length(words: list[str]) -> int:
    """Count the leading words that name the server's program."""
    program = os.path.basename(words[0]) if words else ""
    if program.startswith("python") and re.match(r"-m vllm\.\S*api_server", " ".join(words[1:3])):
        return 3
    if program == "vllm" and words[1:2] != ["serve"]:
        raise ValueError("of vLLM's commands, only `vllm serve` can follow `--`")
    return 2 if program == "vllm" else int(words[:1] == ["serve"])


def _read_options(line: ServeLine, left: list[str]) -> None:
    config: dict[str, Any] = {}
    while left:
        word = left.pop(0)
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-")
        is_size = name == "-tp" or name.startswith("--tensor-") and SIZE.startswith(name)  # argparse takes prefixes
        if not (is_size or name in ("--model", "--config", "--api-key", "--hf-token")):
            line.rest.append(word)
            continue
        values = [attached] if equals else []
        while left and not re.match(r"-\D", left[0]) and (not values or name == "--api-key" and not equals):
            values.append(left.pop(0))
        if name == "--hf-token":  # as a variable, it stays out of the arguments that reports show
            line.variables.update({"HF_TOKEN": values[0]} if values else {})
        elif not values:
            raise ValueError(f"{name} after `--` needs a value")
        elif name == "--config":
            config = _read_config(values[0])
            line.rest += [name, os.path.abspath(values[0])]
        elif name != "--api-key":  # the servers that the commands start need no key
            (line.sizes if is_size else line.models).append(values[0])

    # As in vLLM, the line overrides the file.
    for key, found in (("model", line.models), ("tensor-parallel-size", line.sizes)):
        if key in config and not found:
            found.append(str(config[key]))
    if isinstance(config.get("hf-token"), str):
        line.variables.setdefault("HF_TOKEN", config["hf-token"])


def _read_config(path: str) -> dict[str, Any]:
    import yaml  # type: ignore[import-untyped]

    if not os.path.isfile(path):
        raise ValueError(f"--config {path} " + ("is not a regular file" if os.path.exists(path) else "does not exist"))
    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except yaml.YAMLError as error:  # its text may quote a secret
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"--config {path} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")
        ) from None
    if not isinstance(config, dict):
        raise ValueError(f"--config {path} has to hold `option: value` lines")
    return {str(key).replace("_", "-"): value for key, value in config.items()}
