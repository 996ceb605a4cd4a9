"""Linear layers that hold one rank's zero-padded shard and load it from a whole checkpoint tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ..fast.graphs import outside_graph
from ..ranks.group import Ranks


@dataclass
class ShardLoader:
    """Copies `count` slices from `start` on along `dim`, out of each of `parts` equal sections.

    Slices past a section's end are zeros. Calling it is vLLM's `weight_loader` protocol.
    """

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    dim: int
    start: int
    count: int
    parts: int = 1
    __name__ = "shard_loader"  # vLLM's reloading tells loaders apart by name

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        if tuple(whole.shape) != self.shape:
            raise ValueError(
                f"{self.name}: the checkpoint has shape {tuple(whole.shape)}, but the model needs {self.shape}"
            )
        sections = whole.movedim(self.dim, 0).unflatten(0, (self.parts, -1))
        real = sections[:, self.start : self.start + self.count]
        padding = real.new_zeros(self.parts, self.count - real.shape[1], *real.shape[2:])
        shard = torch.cat([real, padding], 1)  # no copy_ here: vLLM's reload counts them to tell when a layer is whole
        return shard.flatten(0, 1).movedim(0, self.dim).contiguous()

    def __call__(self, param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        param.data.copy_(self.cut(loaded_weight))


def _shard(whole: torch.Tensor, name: str, dim: int, rank: int, count: int, parts: int = 1) -> nn.Parameter:
    loader = ShardLoader(name, tuple(whole.shape), dim, rank * count, count, parts)
    param = nn.Parameter(loader.cut(whole.detach()), requires_grad=False)
    param.weight_loader = loader  # type: ignore[attr-defined]
    return param


class ColumnLinear(nn.Module):
    """Computes `count` of the outputs in each of `parts` fused projections, such as q, k and v."""

    def __init__(self, whole: nn.Linear, name: str, ranks: Ranks, count: int, parts: int) -> None:
        super().__init__()
        self.in_features, self.out_features = whole.in_features, count * parts
        self.weight = _shard(whole.weight, f"{name}.weight", 0, ranks.rank, count, parts)
        self.bias = None if whole.bias is None else _shard(whole.bias, f"{name}.bias", 0, ranks.rank, count, parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    """Takes `count` of the inputs and sums the partial outputs over the ranks. Rank 0 adds the bias."""

    def __init__(self, whole: nn.Linear, name: str, ranks: Ranks, count: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.ranks = count, whole.out_features, ranks
        self.weight = _shard(whole.weight, f"{name}.weight", 1, ranks.rank, count)
        self.bias = whole.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        partial = F.linear(x, self.weight, self.bias if self.ranks.rank == 0 else None)
        return outside_graph(self.ranks.all_reduce, partial)
