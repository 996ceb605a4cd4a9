"""Notices changes to a model, which outdate its trials and its CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import trees
from ..ranks.protocol import Indivisible
from .probe import LIBRARIES
from .randomness import RandomState

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
_OF_TORCH = {"_parameters", "_buffers", "_modules"}  # most are empty, and stay so
_BOOKKEEPING = vars(nn.Module()).keys() - _OF_TORCH


class Watch:
    """Every attribute of a model's modules and of their configs, and each class's forward, as last noted."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._tables: list[Any] = []  # the live dicts and lists
        self._copies: list[Any] = []
        self._modules: list[nn.Module] = []
        self._types: list[type] = []
        self._library_hooks: list[int] = []
        self._classes: list[type[nn.Module]] = []
        self._forwards: list[Any] = []
        self._hooks: list[dict[int, Any]] = []

    def __reduce__(self) -> Any:
        return Watch, (self.model,)  # a copy of the model has tables of its own

    @property
    def is_blank(self) -> bool:
        return not self._tables

    def note(self) -> None:
        modules = list(self.model.modules())
        configs = {id(m.config): m.config for m in modules if hasattr(vars(m).get("config"), "__dict__")}
        self._tables = [table for owner in (*modules, *configs.values()) for table in _tables_of(owner)]
        self._copies = [table.copy() for table in self._tables]
        self._modules, self._types = modules, list(map(type, modules))
        self._classes = list(dict.fromkeys(map(type, modules)))
        self._forwards = [kind.forward for kind in self._classes]
        self._hooks = [*GLOBAL_HOOKS, *(table for m in modules for table in hook_tables(m))]
        self._library_hooks = self._keys_of_library_hooks()

    def has_changed(self) -> bool:
        if self._types != list(map(type, self._modules)) or self._library_hooks != self._keys_of_library_hooks():
            return True
        try:  # comparing containers skips identical values, at C's speed
            return self._tables != self._copies or self._forwards != [kind.forward for kind in self._classes]
        except (RuntimeError, ValueError):  # it met a replaced tensor or array, which has no truth value
            return True

    def foreign_hooks(self) -> list[tuple[dict[int, Any], int]]:
        """Where the user's hooks are. They are no change: neither a trial nor a graph ever runs them."""
        return [(table, key) for table in filter(None, self._hooks) for key in table if is_foreign(table[key])]

    def _keys_of_library_hooks(self) -> list[int]:
        """Not the global ones, which torch's profilers set."""
        tables = filter(None, self._hooks[len(GLOBAL_HOOKS) :])
        return [key for table in tables for key in table if not is_foreign(table[key])]

    @contextmanager
    def hooks_may_only_look(self, device: torch.device) -> Iterator[None]:
        """Raises Indivisible if one of the user's hooks changes a value or draws one, which no trial has covered."""
        hooks = [(table, key, table[key]) for table, key in self.foreign_hooks()]
        if not hooks:
            yield
            return
        random = RandomState(device)
        for table, key, hook in hooks:
            table[key] = _only_looking(hook)
        try:
            yield
            if random.has_moved():
                raise Indivisible("a hook draws random numbers")
        finally:
            random.restore()
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_hooks, module._forward_pre_hooks


def is_foreign(hook: Any) -> bool:
    """The libraries' own hooks are part of the model: they collect its outputs or compute its weights."""
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(LIBRARIES)


def _tables_of(owner: Any) -> list[Any]:
    attributes = vars(owner)
    may_grow = ("_modules",) if isinstance(owner, (nn.Sequential, nn.ModuleList, nn.ModuleDict)) else ()
    inner = [
        value
        for name, value in attributes.items()
        if isinstance(value, (dict, list, set)) and (name not in _OF_TORCH or name in may_grow or value)
        if name not in _BOOKKEEPING
    ]
    return [attributes, *inner]


def _only_looking(hook: Callable[..., Any]) -> Callable[..., None]:
    def look(module: nn.Module, *values: Any) -> None:
        tensors = trees.tensors(values)
        before, marks = [x.clone() for x in tensors], _marks(values)
        result = hook(module, *values)
        replaced = result is not None and not any(result is value for value in values)
        if (
            replaced
            or marks != _marks(values)
            or not all(torch.allclose(x, old, 0, 0, equal_nan=True) for x, old in zip(tensors, before))
        ):
            raise Indivisible(f"a hook on a {type(module).__name__} changes values")

    return look


def _marks(values: Any) -> list[tuple[int, int]]:
    """They change with a replaced entry, or with a write to rows that this rank does not have."""
    return [(id(x), 0 if x.is_inference() else x._version) for x in trees.tensors(values)]
