"""The few collectives that a split tower needs."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """One rank's view of its group. The base class stands alone and talks to nobody."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum `x` over the ranks. It may be overwritten."""
        return x

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        """Join one-dimensional tensors of equal length, in rank order."""
        return flat

    def exchange(self, message: Any) -> list[Any]:
        """Swap small Python objects."""
        return [message]

    def abandon(self, error: Exception) -> None:
        """Release peers that may be waiting for this rank, which is about to raise `error`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Ranks:
        return self  # a copy of a model lives in the same group


class TorchRanks(Ranks):
    """A torch.distributed process group; None is the default group."""

    def __init__(self, group: Any = None) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the given process group")
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.group = group

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):  # gloo's thread may not write to inference tensors
            joined = torch.empty(self.size, len(flat), dtype=flat.dtype, device=flat.device)
            dist.all_gather(list(joined.unbind()), flat, group=self.group)
        return joined.view(-1)

    def exchange(self, message: Any) -> list[Any]:
        messages: list[Any] = [None] * self.size
        with torch.inference_mode(False):
            dist.all_gather_object(messages, message, group=self.group)
        return messages
