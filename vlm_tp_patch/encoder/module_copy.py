"""Copies of modules that share all tensors, hooks and other state with their originals, but are other objects."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

PACKAGE = __name__.partition(".")[0]
Copies = dict[nn.Module, nn.Module]  # original -> copy


def copy_modules(modules: Iterable[nn.Module], copies: Copies | None = None) -> Copies:
    """Return a shallow copy of each of the `modules`, without our overrides. Given `copies` are updated in place.

    Where one of the modules refers to another, or to its methods, the copy refers to the other's copy.
    """
    known = copies or {}
    copies = {module: known[module] if module in known else object.__new__(type(module)) for module in modules}
    for module, copy in copies.items():
        state = {name: _redirect(value, copies) for name, value in vars(module).items() if not _is_ours(value)}
        state["_modules"] = {name: _redirect(child, copies) for name, child in module._modules.items()}
        state["_parameters"], state["_buffers"] = dict(module._parameters), dict(module._buffers)
        vars(copy).clear()
        vars(copy).update(state)
    return copies


def _is_ours(value: Any) -> bool:
    function = value.func if isinstance(value, partial) else value
    return callable(function) and (getattr(function, "__module__", None) or "").partition(".")[0] == PACKAGE


def _redirect(value: Any, copies: Copies) -> Any:
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _redirect(value.__self__, copies))
    if type(value) in (list, tuple) and any(isinstance(entry, nn.Module) for entry in value):
        return type(value)(_redirect(entry, copies) for entry in value)
    return value
