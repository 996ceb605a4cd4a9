"""Notices changes to a model, which outdate its validations and its CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter
from typing import Any, TypeVar

from torch import nn

from .. import pytree
from .user_hooks import GLOBAL_HOOKS, Place, all_hook_tables, foreign_hooks, is_foreign

Class = TypeVar("Class", bound=type)
_CONTAINERS = {"_parameters", "_buffers", "_modules"}  # most are empty, and stay so
_LOADERS_NOTES = "loaded_shard_ids"  # in vLLM's merged linear layers; each reload of the weights replaces it
_BOOKKEEPING = {*vars(nn.Module()), _LOADERS_NOTES} - _CONTAINERS
_SHARDS: dict[type, Any] = {}  # class -> its forward
_OVERRIDES: set[type] = set()  # what a part's forward may be replaced with


def tolerated(kind: Class) -> Class:
    """Mark a class as no change to a shallow guard: a module that replaces an `nn.Linear`, or a forward override."""
    if issubclass(kind, nn.Module):
        _SHARDS[kind] = kind.forward
    else:
        _OVERRIDES.add(kind)
    return kind


class ModuleGuard:
    """A snapshot of a model, to compare it with before each call.

    `ModuleGuard(model)` is deep, as CUDA graphs need. From `snapshot()` on it covers every attribute of the modules
    and of their configs, each class's forward, and the libraries' hooks.

    `ModuleGuard(model, parts)` is shallow, and takes its snapshot at once. It covers the model and the submodules at
    the paths `parts`: their identity, class, forward and settings. Training mode always counts as a change. Weights,
    hooks, the model's own forward override and `tolerated` classes never do.
    """

    def __init__(self, model: nn.Module, parts: Iterable[str] | None = None) -> None:
        self.model, self.parts = model, None if parts is None else list(parts)
        self._tables: list[Any] = []  # the live dicts and lists
        self._copies: list[Any] = []
        self._modules: list[nn.Module] = []
        self._types: list[type] = []
        self._library_hooks: list[int] = []
        self._classes: list[type[nn.Module]] = []
        self._forwards: list[Any] = []
        self._hooks: list[dict[int, Any]] = []
        if parts is not None:
            self.snapshot()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Leave a deep guard's copy blank, since a copy of the model has other tables."""
        return (ModuleGuard, (self.model,)) if self.parts is None else super().__reduce_ex__(protocol)

    @property
    def is_blank(self) -> bool:
        return self.parts is None and not self._tables

    def snapshot(self) -> None:
        """Take a snapshot of the model as it is now."""
        if self.parts is not None:
            model = self.model
            self._root = type(model), type(model).forward, list(model._modules), *_settings(model)
            self._parts = [_snapshot_part(model, path) for path in self.parts]
            return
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
        try:
            return self._anything_changed() if self.parts is None else self._structure_changed()
        except (KeyError, RuntimeError, ValueError):  # an entry is gone, or is now a tensor, which has no truth value
            return True

    def foreign_hooks(self) -> list[Place]:
        """Locate the user's hooks, for a deep guard. They are no change: no validation or graph ever runs them."""
        return foreign_hooks(self._hooks)

    def can_inline_parts(self) -> bool:
        """Tell whether the parts of an unchanged model may go uncalled: no hook expects them, and none is quantized."""
        if any(GLOBAL_HOOKS) and foreign_hooks(GLOBAL_HOOKS):
            return False
        for parent, name, _, _, _, _ in self._parts:
            part = parent._modules[name]
            if part._forward_hooks or part._forward_pre_hooks:
                return False
            for param in part._parameters.values():
                if param is not None and type(param) is not nn.Parameter:
                    return False
        return True

    def _anything_changed(self) -> bool:
        if self._types != list(map(type, self._modules)) or self._library_hooks != self._keys_of_library_hooks():
            return True
        # Comparing containers skips identical values, at C's speed.
        if self._tables != self._copies and self._differ_beyond_the_loaders_notes():
            return True
        return self._forwards != [kind.forward for kind in self._classes]

    def _differ_beyond_the_loaders_notes(self) -> bool:
        for table, copy in zip(self._tables, self._copies):
            if isinstance(copy, dict) and _LOADERS_NOTES in copy:
                copy[_LOADERS_NOTES] = table[_LOADERS_NOTES]
        return self._tables != self._copies

    def _structure_changed(self) -> bool:
        model, (kind, forward, children, read, settings) = self.model, self._root
        attributes = model.__dict__
        if type(model) is not kind or kind.forward is not forward:
            return True
        if read(attributes) != settings or [*attributes["_modules"]] != children:
            return True
        for parent, name, noted, forwards, read, settings in self._parts:
            part = parent._modules[name]
            if (part is not noted and noted is not None) or forwards[type(part)] is not type(part).forward:
                return True
            attributes = part.__dict__
            if read(attributes) != settings or ("forward" in attributes and type(part.forward) not in _OVERRIDES):
                return True
        return False

    def _keys_of_library_hooks(self) -> list[int]:
        """List the libraries' hooks, without the global ones, which torch's profilers set."""
        tables = filter(None, self._hooks[len(GLOBAL_HOOKS) :])
        return [key for table in tables for key in table if not is_foreign(table[key])]


def _snapshot_part(model: nn.Module, path: str) -> tuple[Any, ...]:
    """Return a part's parent, its name, the part, the classes that it may have with their forwards, and its settings.

    An `nn.Linear` is known by its class alone: a reference would keep its weights alive beside its shard's.
    """
    above, _, name = path.rpartition(".")
    parent, part = model.get_submodule(above), model.get_submodule(path)
    if type(part) is nn.Linear:
        return parent, name, None, {nn.Linear: nn.Linear.forward, **_SHARDS}, itemgetter("training"), False
    return parent, name, part, {type(part): type(part).forward}, *_settings(part)


def _settings(module: nn.Module) -> tuple[Any, Any]:
    """Return a getter for the public attributes that are constants or functions, and their values in eval mode."""
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "forward"
        if callable(value) or all(map(pytree.is_constant, value if type(value) is tuple else [value]))
    }
    read = itemgetter("training", *settings)
    return read, read({**settings, "training": False})


def _tables_of(owner: Any) -> list[Any]:
    attributes = vars(owner)
    may_grow = ("_modules",) if isinstance(owner, (nn.Sequential, nn.ModuleList, nn.ModuleDict)) else ()
    inner = [
        value
        for name, value in attributes.items()
        if isinstance(value, (dict, list, set)) and (name not in _CONTAINERS or name in may_grow or value)
        if name not in _BOOKKEEPING
    ]
    return [attributes, *inner]
