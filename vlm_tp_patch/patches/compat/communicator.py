"""vLLM's tensor-parallel group as the ranks of a tower."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...encoder.ranks.group import Ranks, TorchRanks
from ...observe.log import log

PATIENCE = timedelta(seconds=15)
_failures = itertools.count()


def shared_store() -> Any:
    """torch.distributed's key-value store. Unlike a collective, waiting on it has a time limit on every rank."""
    return dist.distributed_c10d._get_default_store()


class Forbidden(Exception):
    """A collective was called by code that only some ranks run."""


class VllmRanks(Ranks):
    """vLLM's tensor-parallel group, with its communicators."""

    def __init__(self) -> None:
        from vllm.distributed import get_tp_group

        self.group = get_tp_group()
        super().__init__(self.group.rank_in_group, self.group.world_size)
        self.control = TorchRanks(self.group.cpu_group) if self.size > 1 else Ranks()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self.group.all_reduce(x)

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):  # see TorchRanks
            return self.group.all_gather(flat, 0)

    def exchange(self, message: Any) -> list[Any]:
        return self.control.exchange(message)

    def abandon(self, error: Exception) -> None:
        """vLLM hears errors from the last stage's first rank only, but it notices any worker's death."""
        from vllm.distributed import get_pp_group

        if self.size == 1:
            return
        heard = get_pp_group().is_last_rank and (self._all_are_raising() or self.rank == 0)
        if not heard:
            log().critical(
                "the vision encoder failed on rank %d; ending it to free its peers", self.rank, exc_info=error
            )
            os._exit(1)

    def _all_are_raising(self) -> bool:
        store, failure = shared_store(), f"vlm_tp_patch/failure/{next(_failures)}"
        store.set(f"{failure}/{dist.get_rank()}", "1")
        try:
            store.wait([f"{failure}/{rank}" for rank in self.group.ranks], PATIENCE)
        except RuntimeError:
            return False
        return True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Make the group's collectives raise, where they would otherwise hang."""

        def refuse(*_: Any, **__: Any) -> None:
            raise Forbidden

        names = [name for name in ("all_reduce", "all_gather", "gather") if name not in vars(self.group)]
        vars(self.group).update(dict.fromkeys(names, refuse))
        try:
            yield
        finally:
            for name in names:
                delattr(self.group, name)
