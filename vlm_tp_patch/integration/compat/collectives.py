"""Lets vLLM's code run on one rank: as if that were the only one, or with an error where a collective would hang."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...distributed.sync import Unsupported
from ...encoder import pytree

REASON = "it calls a collective, which needs every rank"


class _Refusal:
    """Stands in for whatever a coordinator talks through."""

    def __init__(self) -> None:
        self.was_asked = False

    def _refuse(self, *_: Any) -> Any:
        self.was_asked = True
        raise Unsupported(REASON)

    __getattr__ = __hash__ = _refuse  # torch looks a process group up in its tables


@contextmanager
def single_rank_group() -> Iterator[None]:
    """All of vLLM's getters and collectives for TP go through one global, and do nothing in a group of one."""
    from vllm.distributed import parallel_state

    group = parallel_state.get_tp_group()
    alone = copy.copy(group)
    alone.world_size, alone.rank_in_group, alone.ranks = 1, 0, [group.rank]
    parallel_state._TP = alone
    try:
        yield
    finally:
        parallel_state._TP = group


@contextmanager
def collectives_forbidden() -> Iterator[None]:
    """Every collective of every coordinator needs a process group, a communicator or a queue. So these are taken
    away, and no list of methods has to keep up with vLLM. Raises Unsupported even if the code inside hid the error."""
    refusal = _Refusal()
    taken = [(vars(group), name, value) for group in _coordinators() for name, value in _channels(group)]
    for attributes, name, _ in taken:
        attributes[name] = refusal
    try:
        yield
    except Exception:
        if not refusal.was_asked:
            raise
    finally:
        for attributes, name, value in taken:
            attributes[name] = value
    if refusal.was_asked:
        raise Unsupported(REASON)


def _coordinators() -> list[Any]:
    from vllm.distributed import parallel_state

    found = [value for value in vars(parallel_state).values() if isinstance(value, parallel_state.GroupCoordinator)]
    return [group for group in dict.fromkeys(found) if group.world_size > 1]


def _channels(group: Any) -> list[tuple[str, Any]]:
    def is_data(value: Any) -> bool:
        return all(pytree.is_constant(leaf) or isinstance(leaf, (torch.device, set)) for leaf in pytree.leaves(value))

    return [(name, value) for name, value in vars(group).items() if not is_data(value)]
