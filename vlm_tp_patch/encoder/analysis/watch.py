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

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}


class Watch:
    """Every attribute of a model's modules and of their configs, and each class's forward, as last noted."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._tables: list[Any] = []  # the live dicts and lists
        self._copies: list[Any] = []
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
        self._classes = list(dict.fromkeys(map(type, modules)))
        self._forwards = [kind.forward for kind in self._classes]
        self._hooks = [*GLOBAL_HOOKS, *(table for m in modules for table in hook_tables(m))]

    def has_changed(self) -> bool:
        try:  # comparing containers skips identical values, at C's speed
            return self._tables != self._copies or self._forwards != [kind.forward for kind in self._classes]
        except (RuntimeError, ValueError):  # it met a replaced tensor or array, which has no truth value
            return True

    def foreign_hooks(self) -> list[tuple[dict[int, Any], int]]:
        """Where the user's hooks are. They are no change: neither a trial nor a graph ever runs them."""
        return [(table, key) for table in filter(None, self._hooks) for key in table if is_foreign(table[key])]

    @contextmanager
    def hooks_may_only_look(self) -> Iterator[None]:
        """Raises Indivisible if one of the user's hooks changes a value, which no trial has covered."""
        hooks = [(table, key, table[key]) for table, key in self.foreign_hooks()]
        for table, key, hook in hooks:
            table[key] = _only_looking(hook)
        try:
            yield
        finally:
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
    inner = [value for name, value in attributes.items() if name not in _BOOKKEEPING]
    return [attributes, *(value for value in inner if isinstance(value, (dict, list, set)) and value)]


def _only_looking(hook: Callable[..., Any]) -> Callable[..., None]:
    def look(module: nn.Module, *values: Any) -> None:
        tensors = trees.tensors(values)
        before = [x.clone() for x in tensors]
        result = hook(module, *values)
        replaced = result is not None and not any(result is value for value in values)
        if replaced or not all(torch.allclose(x, old, 0, 0, equal_nan=True) for x, old in zip(tensors, before)):
            raise Indivisible(f"a hook on a {type(module).__name__} changes values")

    return look
