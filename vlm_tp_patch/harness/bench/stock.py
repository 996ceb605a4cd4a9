"""A tower as the newest vLLM runs it, imitated outside vLLM."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...distributed.group import Group
from ...encoder.fused import patch_embed
from ...encoder.overrides import apply_overrides
from ...encoder.strategies.tensor_parallel import planner
from ...encoder.strategies.tensor_parallel.linear import ColumnLinear, RowLinear
from ...telemetry.events import TowerEvents

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def split_timm_tower(model: nn.Module, ranks: Group) -> None:
    """Its MLPs are sharded, unaligned."""
    mlps: list[Any] = [m for m in model.modules() if type(m).__name__ == "Mlp" and ranks.world_size > 1]
    for mlp in mlps:
        count = -(-mlp.fc1.out_features // ranks.world_size)
        mlp.fc1, mlp.fc2 = ColumnLinear(mlp.fc1, "", ranks, count, 1), RowLinear(mlp.fc2, "", ranks, count)


def split_transformers_tower(model: nn.Module, ranks: Group) -> None:
    """Its attention is sharded, q, k and v are one product, and so is the patch embedding."""
    if ranks.world_size > 1:
        found = planner.plan(model, ranks.world_size)
        attention = found._replace(sharded={path: recipe for path, recipe in found.sharded.items() if recipe.head_dim})
        apply_overrides(attention.overrides(model, "", ranks, TowerEvents("bench", "stock")))
    for layer in list(model.modules()):
        if set(PROJECTIONS) <= layer._modules.keys():
            fused = _Fused([getattr(layer, name) for name in PROJECTIONS])
            for name in PROJECTIONS:
                getattr(layer, name).forward = fused.next_part
    apply_overrides(patch_embed.plan(model))


def embed_clips_by_a_product(model: nn.Module) -> None:
    """vLLM does that with or without the shim."""
    for conv in model.modules():
        if isinstance(conv, nn.Conv3d) and conv.kernel_size == conv.stride:
            conv.forward = _PatchProduct(conv)  # type: ignore[method-assign, assignment]


class _PatchProduct:
    def __init__(self, conv: nn.Conv3d) -> None:
        self.conv = conv

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[2:] != self.conv.kernel_size:
            return nn.Conv3d.forward(self.conv, x)
        return F.linear(x.flatten(1), self.conv.weight.flatten(1), self.conv.bias)[..., None, None, None]


class _Fused:
    """The first of three calls computes all three results."""

    def __init__(self, linears: list[Any]) -> None:
        self.widths, self.waiting = [len(own.weight) for own in linears], list[torch.Tensor]()
        biases = [own.weight.new_zeros(len(own.weight)) if own.bias is None else own.bias for own in linears]
        self.weight, self.bias = torch.cat([own.weight for own in linears]), torch.cat(biases)
        for own, rows in zip(linears, self.weight.split(self.widths)):
            own.weight.data = rows

    def next_part(self, x: torch.Tensor) -> torch.Tensor:
        self.waiting = self.waiting or list(F.linear(x, self.weight, self.bias).split(self.widths, -1))
        return self.waiting.pop(0)
