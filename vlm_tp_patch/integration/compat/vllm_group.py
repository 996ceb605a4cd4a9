"""vLLM's tensor-parallel group as the ranks of a tower."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch

from ...distributed import group as control
from ...distributed.group import START_UP, Group
from ...patching.edits import Edits
from ...telemetry.log import log
from .collectives import collectives_forbidden
from .config_view import VllmConfigView
from .introspection import lookup


class VllmGroup(Group):
    """It keeps vLLM's coordinator and none of its process groups, which recovery from a fault replaces."""

    def __init__(self, engine: VllmConfigView | None = None) -> None:
        from vllm.distributed import get_tp_group

        self.coordinator = get_tp_group()
        super().__init__(self.coordinator.rank_in_group, self.coordinator.world_size)
        self.may_end_worker = (engine or VllmConfigView()).owns_its_workers

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self.coordinator.all_reduce(x)

    def all_gather_into(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """vLLM's own method would allocate. Where it has its own NCCL communicator, torch's would take more memory."""
        nccl = lookup(self.coordinator, "device_communicator.pynccl_comm")
        if own.is_cuda and hasattr(nccl, "all_gather") and not nccl.disabled:
            nccl.all_gather(rows, own)
        else:
            control.all_gather_into(self.coordinator.device_group, rows, own)

    def all_gather_object(self, message: Any) -> list[Any]:
        return control.all_gather_object(self.coordinator.cpu_group, message) if self.world_size > 1 else [message]

    def barrier(self, patience: timedelta = START_UP) -> None:
        if self.world_size > 1:
            control.barrier(self.coordinator.cpu_group, patience)

    def forbid_collectives(self) -> AbstractContextManager[None]:
        return collectives_forbidden()

    @contextmanager
    def notice_gathers(self, notice: Callable[[], None]) -> Iterator[None]:
        from vllm.distributed.parallel_state import GroupCoordinator

        def all_gather(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            notice()
            return stock(*args, **kwargs)

        with Edits() as edits:
            edits.wrap(GroupCoordinator, "all_gather", all_gather)
            yield

    def all_are_failing(self) -> bool:
        return self.world_size == 1 or control.all_are_failing(self.coordinator.cpu_group)

    def abort(self, error: Exception, peers_wait: bool) -> None:
        """The peers always wait, for the language model's all-reduce if not for the tower's.

        vLLM hears errors from the last stage's first rank only, but it notices any worker's death.
        """
        from vllm.distributed import get_pp_group

        if self.world_size == 1 or not self.may_end_worker:
            return
        if get_pp_group().is_last_rank and (self.all_are_failing() or self.rank == 0):
            return
        log().critical("the vision encoder failed on rank %d; ending it to free its peers", self.rank, exc_info=error)
        os._exit(1)
