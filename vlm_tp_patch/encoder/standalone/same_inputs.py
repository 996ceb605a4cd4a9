"""Checks that all ranks make the same call. vLLM gives its ranks the same inputs; other programs may not."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from ...distributed.group import Group
from ...distributed.sync import first_difference, run_on_all_ranks
from .. import pytree
from ..validate.checksum import checksum


def check_same_inputs(group: Group, method: str, arguments: Mapping[str, Any]) -> None:
    def describe() -> dict[str, str]:
        return {"the method": method, **{name: _describe(value) for name, value in arguments.items()}}

    _, calls = run_on_all_ranks(group, describe, lambda description: description)
    if difference := first_difference(calls):
        rank, name = difference
        raise ValueError(
            f"ranks 0 and {rank} were given different inputs: {name} is {calls[0].get(name, 'missing')} on one and "
            f"{calls[rank].get(name, 'missing')} on the other. Call a split model with the same input on every rank."
        )


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} with checksum {crc_of(value):08x}"
    if pytree.is_constant(value):
        return repr(value)
    if isinstance(value, (set, frozenset)):  # whose order differs among processes
        return repr(sorted(map(_describe, value)))
    try:
        parts = pytree.flatten(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return f"a {type(value).__name__}"
    contents = parts.outline + " ".join(map(_describe, parts.tensors)).encode()
    return f"a {type(value).__name__} with checksum {zlib.crc32(contents):08x}"


def crc_of(tensor: torch.Tensor) -> int:
    if not tensor.numel() or tensor.is_meta:
        return 0
    sums = checksum([tensor])
    on_cpu = bytearray(sums.nbytes)
    torch.frombuffer(on_cpu, dtype=torch.int64).copy_(sums)
    return zlib.crc32(on_cpu)
