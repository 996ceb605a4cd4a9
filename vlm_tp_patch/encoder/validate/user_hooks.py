"""Keeps the user's forward hooks safe in code that only some ranks run, each on its local items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...distributed.group import Group
from ...distributed.sync import Unsupported
from .. import pytree
from .randomness import RandomState

Hook = Callable[..., Any]
Place = tuple[dict[int, Hook], int]  # a table of hooks, and a key in it
LIBRARIES = ("timm.", "transformers.", "kernels.", "torch.")  # transformers decorates layers with `kernels`
GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


def hook_tables(module: nn.Module) -> tuple[dict[int, Hook], dict[int, Hook]]:
    return module._forward_hooks, module._forward_pre_hooks


def all_hook_tables(model: nn.Module) -> list[dict[int, Hook]]:
    return [*GLOBAL_HOOKS, *(table for module in model.modules() for table in hook_tables(module))]


def is_foreign(hook: Any) -> bool:
    """Tell whether a hook is the user's. The libraries' are part of the model: they collect outputs or make weights."""
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(LIBRARIES)


def foreign_hooks(tables: Iterable[dict[int, Hook]]) -> list[Place]:
    return [(table, key) for table in filter(None, tables) for key in table if is_foreign(table[key])]


def without_collectives(hooks: Sequence[Place], group: Group | None = None) -> AbstractContextManager[None]:
    """Make a hook raise Unsupported where it calls a collective, which an idle rank would never join.

    That covers torch.distributed's. Give `group` for vLLM's too, unless they are forbidden already.
    """

    def guard(hook: Hook) -> Hook:
        def guarded(*args: Any) -> Any:
            with (group or Group()).forbid_collectives(), _NoCollectives():
                return hook(*args)

        return guarded

    return _wrapped(hooks, guard)


class _NoCollectives(TorchDispatchMode):
    """Forbids collectives in this thread, and raises on exit even if the code inside has hidden the error."""

    was_called = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            self.was_called = True
            raise RuntimeError(f"{op} needs every rank")
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self.was_called:
            raise Unsupported("a hook calls a collective, which needs every rank")


@contextmanager
def read_only(hooks: Sequence[Place], device: torch.device) -> Iterator[None]:
    """Raise Unsupported if a hook changes a value or draws one, which no validation has covered."""
    if not hooks:
        yield
        return
    random = RandomState(device)
    try:
        with _wrapped(hooks, _read_only):
            yield
        if random.has_moved():
            raise Unsupported("a hook draws random numbers")
    finally:
        random.restore()


@contextmanager
def _wrapped(hooks: Sequence[Place], wrap: Callable[[Hook], Hook]) -> Iterator[None]:
    before = [(table, key, table[key]) for table, key in hooks]
    for table, key, hook in before:
        table[key] = wrap(hook)
    try:
        yield
    finally:
        for table, key, hook in before:
            if key in table:  # it may have removed itself
                table[key] = hook


def _read_only(hook: Callable[..., Any]) -> Callable[..., None]:
    def checked(module: nn.Module, *values: Any) -> None:
        tensors = pytree.tensors(values)
        before, versions = [x.clone() for x in tensors], _versions(values)
        result = hook(module, *values)
        replaced = result is not None and not any(result is value for value in values)
        if (
            replaced
            or versions != _versions(values)
            or not all(torch.allclose(x, old, 0, 0, equal_nan=True) for x, old in zip(tensors, before))
        ):
            raise Unsupported(f"a hook on a {type(module).__name__} changes values")

    return checked


def _versions(values: Any) -> list[tuple[int, int]]:
    """Return each tensor's id and version, which show a replaced entry or a write to rows that this rank lacks."""
    return [(id(x), 0 if x.is_inference() else x._version) for x in pytree.tensors(values)]
