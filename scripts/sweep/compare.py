"""What "the same result" means in float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

BOUND = 1e-5


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-30))


def float_tensors(output: Any) -> list[torch.Tensor]:
    if torch.is_tensor(output):
        return [output] if output.is_floating_point() else []
    return [tensor for part in (_parts(output) or {}).values() for tensor in float_tensors(part)]


def difference(got: Any, want: Any, path: str = "output") -> str | None:
    """The first difference in type, keys, order, shape or value."""
    if type(got) is not type(want):
        return f"{path} is {type(got).__name__}, not {type(want).__name__}"
    if torch.is_tensor(want):
        return _tensor_difference(got, want, path)
    got_parts, want_parts = _parts(got), _parts(want)
    if want_parts is None:
        return None if got == want else f"{path} is {got!r}, not {want!r}"
    if list(got_parts) != list(want_parts):
        return f"{path} has keys {list(got_parts)}, not {list(want_parts)}"
    differences = (difference(got_parts[key], part, f"{path}.{key}") for key, part in want_parts.items())
    return next(filter(None, differences), None)


def _parts(value: Any) -> dict | None:
    """A container's entries, with the attributes that a Transformers output may carry beside its keys."""
    attributes = {name: part for name, part in getattr(value, "__dict__", {}).items() if part is not None}
    if isinstance(value, Mapping):
        return {**value, **attributes}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return attributes or None


def _tensor_difference(got: torch.Tensor, want: torch.Tensor, path: str) -> str | None:
    if got.dtype != want.dtype:
        return f"{path} is {got.dtype}, not {want.dtype}"
    if got.shape != want.shape:
        return f"{path} has shape {tuple(got.shape)}, not {tuple(want.shape)}"
    if torch.equal(got, want):
        return None
    if not want.is_floating_point():
        return f"{path} has other values"
    error = relative_error(got, want)
    return None if error <= BOUND else f"{path} is off by {error:.1e}"
