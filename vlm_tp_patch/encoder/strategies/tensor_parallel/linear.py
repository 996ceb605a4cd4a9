"""Linear layers that hold one rank's zero-padded shard and load it from a full checkpoint tensor.

To their callers they act as the unsharded layer, which is right whatever happens between them. Only inside
`local_columns()`, where validation has shown that to hold, do they keep to this rank's columns and save a collective.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ....context import scoped
from ....distributed.graph_break import graph_break_in_place
from ....distributed.group import Group
from ...validate.guard import tolerated

_is_local: ContextVar[bool] = ContextVar("local columns only", default=False)


@dataclass
class ShardLoader:
    """Copies `count` slices from `start` on along `dim`, out of each of `parts` equal sections.

    Slices past a section's end are zeros. Calling it is vLLM's `weight_loader` protocol.
    """

    name: str
    shape: tuple[int, ...]  # of the full tensor
    dim: int
    start: int
    count: int
    parts: int = 1
    __name__ = "shard_loader"  # vLLM's reloading tells loaders apart by name

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        if tuple(full.shape) != self.shape:
            raise ValueError(
                f"{self.name}: the checkpoint has shape {tuple(full.shape)}, but the model needs {self.shape}"
            )
        sections = full.movedim(self.dim, 0).unflatten(0, (self.parts, -1))
        real = sections[:, self.start : self.start + self.count]
        padding = real.new_zeros(self.parts, self.count - real.shape[1], *real.shape[2:])
        shard = torch.cat([real, padding], 1)  # no copy_ here: vLLM's reload counts them to tell when a layer is loaded
        return shard.flatten(0, 1).movedim(0, self.dim).contiguous()

    def __call__(self, param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        try:
            shard = self.cut(loaded_weight)
        except NotImplementedError as error:  # a tensor without data, which records the slice that is taken from it
            raise NotImplementedError(
                f"{self.name}: in weights mode vlm_tp_patch pads each rank's shard, which this way of sending weights "
                "can't do. Start the engine with VLM_TP_PATCH_MODE=data or VLM_TP_PATCH=0."
            ) from error
        param.data.copy_(shard)


def _shard(full: torch.Tensor, name: str, dim: int, rank: int, count: int, parts: int = 1) -> nn.Parameter:
    loader = ShardLoader(name, tuple(full.shape), dim, rank * count, count, parts)
    param = nn.Parameter(loader.cut(full.detach()), requires_grad=False)
    param.weight_loader = loader  # type: ignore[attr-defined]
    return param


@tolerated
class ColumnLinear(nn.Module):
    """Computes `count` of the outputs in each of `parts` fused projections, such as q, k and v."""

    def __init__(self, full: nn.Linear, name: str, group: Group, count: int, parts: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.group = full.in_features, count * parts, group
        self.parts, self.full_width = parts, full.out_features // parts
        self.full_shape = (full.out_features, full.in_features)
        self.weight = _shard(full.weight, f"{name}.weight", 0, group.rank, count, parts)
        self.bias = None if full.bias is None else _shard(full.bias, f"{name}.bias", 0, group.rank, count, parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        local = F.linear(x, self.weight, self.bias)
        if _is_local.get():
            return local
        # A sum with zeros for the others' columns, since only a result shaped like its input fits a graph break.
        count, rank, world_size = self.out_features // self.parts, self.group.rank, self.group.world_size
        spread = F.pad(local.unflatten(-1, (self.parts, count)), (rank * count, (world_size - 1 - rank) * count))
        every = graph_break_in_place(self.group.all_reduce, spread.contiguous())
        return every[..., : self.full_width].contiguous().flatten(-2)


@tolerated
class RowLinear(nn.Module):
    """Takes `count` of the inputs and sums the partial outputs over the ranks. Rank 0 adds the bias."""

    def __init__(self, full: nn.Linear, name: str, group: Group, count: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.group = count, full.out_features, group
        self.full_shape = (full.out_features, full.in_features)
        self.weight = _shard(full.weight, f"{name}.weight", 1, group.rank, count)
        self.bias = full.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not _is_local.get():
            x = local_slices(x, -1, self.group.rank, self.in_features)
        partial = F.linear(x, self.weight, self.bias if self.group.rank == 0 else None)
        return graph_break_in_place(self.group.all_reduce, partial)


def local_slices(full: torch.Tensor, dim: int, rank: int, count: int) -> torch.Tensor:
    """Return this rank's `count` slices along `dim`, with zeros for those past the end."""
    real = full.movedim(dim, -1)[..., rank * count : (rank + 1) * count]
    return F.pad(real, (0, count - real.shape[-1])).movedim(-1, dim).contiguous()


def local_columns() -> AbstractContextManager[None]:
    """Make a ColumnLinear return this rank's columns alone, and a RowLinear expect just those."""
    return scoped(_is_local, True)
