"""Changes what vLLM's process groups do for one thread: act as a group of one, or raise in place of a collective.

vLLM keeps its groups in process globals, which other threads use meanwhile, such as the expert load balancer's. So no
call swaps a global. Two hooks are installed once, and both consult a ContextVar:

- around `get_tp_group`, through which all of vLLM's TP getters and collectives go;
- on the attributes of GroupCoordinator that hold a process group, a communicator or a queue. Every collective needs one
  of them, so no list of methods has to keep up with vLLM.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from ...context import scoped
from ...distributed.sync import Unsupported
from ...encoder import pytree
from ...patching.registry import registry

REASON = "it calls a collective, which needs every rank"
HOOKED = "_vlm_tp_hooked"
_tp_group: ContextVar[Any] = ContextVar("in place of vLLM's TP group", default=None)
_on_collective: ContextVar[Callable[[], None] | None] = ContextVar("called before a collective", default=None)


def tp_group_replaced_by(coordinator: Any) -> AbstractContextManager[None]:
    """Have `get_tp_group()` return `coordinator` on this thread."""
    _hook_the_getter()
    return scoped(_tp_group, coordinator)


def single_rank_group() -> AbstractContextManager[None]:
    """Give this thread a TP group of one, in which vLLM shards nothing and its collectives do nothing."""
    return pretended_group(1)


def pretended_group(size: int) -> AbstractContextManager[None]:
    """Make this thread the first rank of a TP group of `size`. Above one rank, that serves only to build layers."""
    from vllm.distributed import parallel_state

    group = copy.copy(parallel_state.get_tp_group())
    group.world_size, group.rank_in_group, group.ranks = size, 0, [group.rank] * size
    return tp_group_replaced_by(group)


def current_group() -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which this thread has the TP group again that it has now."""
    from vllm.distributed import parallel_state

    return partial(tp_group_replaced_by, parallel_state.get_tp_group())


@contextmanager
def all_reduces_skipped() -> Iterator[None]:
    """Let one rank try a sharded layer alone: it keeps its partial sums. Any other collective raises Unsupported."""
    from vllm.distributed import parallel_state

    skipping = copy.copy(parallel_state.get_tp_group())
    skipping.all_reduce = lambda x: x
    with collectives_forbidden(), tp_group_replaced_by(skipping):
        yield


def on_collective(callback: Callable[[], None] | None) -> AbstractContextManager[None]:
    """Call `callback` whenever this thread is about to communicate through one of vLLM's groups."""
    _hook_the_channels()
    return scoped(_on_collective, callback)


@contextmanager
def collectives_forbidden() -> Iterator[None]:
    """Raise Unsupported where this thread would run a collective, even if the code inside hides that error."""
    attempts = []

    def refuse() -> None:
        attempts.append(True)
        raise Unsupported(REASON)

    try:
        with on_collective(refuse):
            yield
    except Exception:
        if not attempts:
            raise
    if attempts:
        raise Unsupported(REASON)


# Dynamo can't trace a ContextVar. It calls these two while it compiles a model, and keeps their answers.
@torch.compiler.assume_constant_result
def _is_replaced() -> bool:
    return _tp_group.get() is not None


@torch.compiler.assume_constant_result
def _replacement() -> Any:
    return _tp_group.get()


def _hook_the_getter() -> None:
    from vllm.distributed import parallel_state

    stock, edits = parallel_state.get_tp_group, registry.lasting
    if HOOKED in vars(parallel_state):
        return
    edits.set(parallel_state, HOOKED, True)
    edits.wrap(parallel_state, "get_tp_group", lambda original: _replacement() if _is_replaced() else original())
    for module in list(sys.modules.values()):  # a plugin's models may have imported it too
        if getattr(module, "__dict__", {}).get("get_tp_group") is stock:
            edits.set(module, "get_tp_group", parallel_state.get_tp_group)


def _hook_the_channels() -> None:
    from vllm.distributed import parallel_state

    coordinator_class, edits = parallel_state.GroupCoordinator, registry.lasting
    if HOOKED in vars(coordinator_class):
        return
    edits.set(coordinator_class, HOOKED, True)
    coordinators = [value for value in vars(parallel_state).values() if isinstance(value, coordinator_class)]
    for name in {name for group in coordinators for name, value in vars(group).items() if _is_channel(name, value)}:
        edits.set(coordinator_class, name, _channel(name))
        for coordinator in filter(lambda group: name in vars(group), coordinators):
            setattr(coordinator, name, vars(coordinator)[name])


def _channel(name: str) -> property:
    """Return a property over the instance attribute `name`, which reports each read to `on_collective`'s callback."""
    alias = f"_vlm_tp_{name}"  # for Dynamo, which in older releases can't read past a property

    def read(coordinator: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(coordinator, alias)
        if (callback := _on_collective.get()) and coordinator.world_size > 1:
            callback()
        return vars(coordinator)[name] if name in vars(coordinator) else getattr(coordinator, alias)

    def write(coordinator: Any, value: Any) -> None:
        vars(coordinator).update({name: value, alias: value})

    def delete(coordinator: Any) -> None:
        del vars(coordinator)[name]
        vars(coordinator).pop(alias, None)

    return property(read, write, delete)


def _is_channel(name: str, value: Any) -> bool:
    is_data = all(pytree.is_constant(leaf) or isinstance(leaf, (torch.device, set)) for leaf in pytree.leaves(value))
    return not (is_data or name.startswith("_vlm_tp_"))
