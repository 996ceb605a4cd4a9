"""vLLM's tensor-parallel group, as a `Group`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch

from ...distributed import group as torch_group
from ...distributed.group import STARTUP_TIMEOUT, Group
from ...telemetry.log import log
from . import collectives
from .config_view import VllmConfigView
from .introspection import lookup


class VllmGroup(Group):
    """It keeps vLLM's coordinator and none of its process groups, which recovery from a fault replaces."""

    def __init__(self, config: VllmConfigView | None = None) -> None:
        from vllm.distributed import get_tp_group

        self.coordinator = get_tp_group()
        super().__init__(self.coordinator.rank_in_group, self.coordinator.world_size)
        self.may_end_worker = (config or VllmConfigView()).owns_its_workers

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self.coordinator.all_reduce(x)

    def all_gather_into(self, rows: torch.Tensor, local: torch.Tensor) -> None:
        """Use vLLM's NCCL communicator, since torch's would take more memory, but not its method, which allocates."""
        nccl = lookup(self.coordinator, "device_communicator.pynccl_comm")
        if local.is_cuda and hasattr(nccl, "all_gather") and not nccl.disabled:
            nccl.all_gather(rows, local)
        else:
            torch_group.all_gather_into(self.coordinator.device_group, rows, local)

    def all_gather_object(self, message: Any) -> list[Any]:
        return torch_group.all_gather_object(self.coordinator.cpu_group, message) if self.world_size > 1 else [message]

    def barrier(self, timeout: timedelta = STARTUP_TIMEOUT) -> None:
        if self.world_size > 1:
            torch_group.barrier(self.coordinator.cpu_group, timeout)

    def all_are_failing(self) -> bool:
        return self.world_size == 1 or torch_group.all_are_failing(self.coordinator.cpu_group)

    def abort(self, error: Exception, peers_wait: bool) -> None:
        """End this worker if nothing else would free its peers, which always wait for some all-reduce.

        vLLM hears errors from the last stage's first rank only, but it notices any worker's death.
        """
        from vllm.distributed import get_pp_group

        if self.world_size == 1 or not self.may_end_worker:
            return
        # The roll call takes up to 15 s. It comes first, since the peers that fail too expect every rank in it.
        engine_hears_of_it = get_pp_group().is_last_rank and (self.all_are_failing() or self.rank == 0)
        if engine_hears_of_it:
            return
        log().critical("the vision encoder failed on rank %d; ending it to free its peers", self.rank, exc_info=error)
        os._exit(1)

    def forbid_collectives(self) -> AbstractContextManager[None]:
        return collectives.collectives_forbidden()

    def on_collective(self, callback: Callable[[], None] | None) -> AbstractContextManager[None]:
        return collectives.on_collective(callback)

    def as_single_rank(self) -> AbstractContextManager[None]:
        return collectives.single_rank_group()
