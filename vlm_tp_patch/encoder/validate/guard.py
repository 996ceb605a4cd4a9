"""Notices changes to a model, which outdate its trials and its CUDA graphs."""

from __future__ import annotations

from typing import Any

from torch import nn

from .. import pytree
from .user_hooks import GLOBAL_HOOKS, all_hook_tables, foreign_hooks, is_foreign

_OF_TORCH = {"_parameters", "_buffers", "_modules"}  # most are empty, and stay so
_BOOKKEEPING = vars(nn.Module()).keys() - _OF_TORCH


class ModuleGuard:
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
        return ModuleGuard, (self.model,)  # a copy of the model has tables of its own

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
        self._hooks = all_hook_tables(self.model)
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
        return foreign_hooks(self._hooks)

    def _keys_of_library_hooks(self) -> list[int]:
        """Not the global ones, which torch's profilers set."""
        tables = filter(None, self._hooks[len(GLOBAL_HOOKS) :])
        return [key for table in tables for key in table if not is_foreign(table[key])]


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that a trial ran with. Its result holds while `has_settings` is true."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if pytree.is_constant(value) and name != "training"}


def has_settings(module: nn.Module, settings: dict[str, Any]) -> bool:
    try:
        return settings.items() <= vars(module).items()
    except (RuntimeError, ValueError):  # one is now a tensor or an array, which has no truth value
        return False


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
