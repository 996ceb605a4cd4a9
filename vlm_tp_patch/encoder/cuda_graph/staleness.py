"""Notices what makes the CUDA graphs of an engine's encoder stale."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from ..overrides import is_our_override
from ..validate.guard import ModuleGuard
from ..validate.user_hooks import all_hook_tables, foreign_hooks
from .graph import AddressGuard


class StalenessCheck:
    """Covers `roots`, which are towers, projectors or lists of blocks, and the tensors that their graphs read.

    A root's children are compared in full if a graph reads their weights. The other modules may keep caches, such as a
    table of positions, so only their settings, lists, configs, members and methods count, and the buffers that a graph
    reads. Of `model` itself, which also keeps the state of a step, only the attributes `names` do.
    """

    def __init__(
        self, roots: Sequence[nn.Module], reads: Sequence[AddressGuard], model: Any = None, names: Collection[str] = ()
    ) -> None:
        read = {id(tensor) for guard in reads for tensor in guard.tensors}
        children = [child for root in roots for child in root.children()]
        captured = nn.ModuleList(child for child in children if not read.isdisjoint(map(id, child.parameters())))
        self._others = list({module for root in roots for module in root.modules()} - set(captured.modules()))
        self._model, self._names, self._hook_tables = model, list(names), all_hook_tables(nn.ModuleList(roots))
        self._addresses = AddressGuard([*(x for guard in reads for x in guard.tensors), *captured.parameters()])
        self._guards = [ModuleGuard(captured), *(ModuleGuard(module, parts=()) for module in self._others)]
        self._guards[0].snapshot()
        self._buffers = [(m._buffers, name) for m in self._others for name, x in m._buffers.items() if id(x) in read]
        self._methods = _methods_of({type(module) for root in roots for module in root.modules()})
        self._members = list(self._find_members())

    def has_hooks(self) -> bool:
        return bool(foreign_hooks(self._hook_tables))

    def has_changed(self) -> bool:
        if self._addresses.has_moved() or list(map(id, self._find_members())) != list(map(id, self._members)):
            return True
        return any(guard.has_changed() for guard in self._guards)

    def _find_members(self) -> Iterator[Any]:
        """Yield the objects that have to stay the same ones."""
        for module in self._others:
            yield from (*module._modules.values(), *module._parameters.values(), _users_forward(module))
            for name, value in vars(module).items():
                if name == "config" and hasattr(value, "__dict__"):
                    yield from vars(value).values()
                elif type(value) is list and not name.startswith("_"):
                    yield from value
                elif callable(value) and name != "forward":
                    yield value
        yield from (table.get(name) for table, name in self._buffers)
        yield from (getattr(kind, name, None) for kind, name in self._methods)
        for name in self._names:
            tables = vars(self._model), self._model._modules, self._model._parameters, self._model._buffers
            yield from (table.get(name) for table in tables)
            yield next((vars(kind)[name] for kind in type(self._model).__mro__ if name in vars(kind)), None)
        if "config" in self._names:
            yield from vars(self._model.config).values()


def _methods_of(kinds: Collection[type]) -> list[tuple[type, str]]:
    """List each class's plain methods, without those that every module has."""
    names = {(kind, name) for kind in kinds for base in kind.__mro__ for name in vars(base)}
    own = ((kind, name) for kind, name in names if not hasattr(nn.Module, name))
    return [(kind, name) for kind, name in own if type(getattr(kind, name, None)) is FunctionType]


def _users_forward(module: nn.Module) -> Any:
    """Return the forward that a user has given `module`, if any. Ours come and go from call to call."""
    forward = vars(module).get("forward")
    while forward is not None and is_our_override(forward):
        forward = getattr(forward, "__wrapped__", None)
    return None if getattr(forward, "__func__", None) is type(module).forward else forward
