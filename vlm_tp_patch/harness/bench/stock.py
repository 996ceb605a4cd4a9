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


def split_timm_tower(model: nn.Module, group: Group) -> None:
    """Shard the MLPs, without aligning the shards."""
    mlps: list[Any] = [m for m in model.modules() if type(m).__name__ == "Mlp" and group.world_size > 1]
    for mlp in mlps:
        count = -(-mlp.fc1.out_features // group.world_size)
        mlp.fc1, mlp.fc2 = ColumnLinear(mlp.fc1, "", group, count, 1), RowLinear(mlp.fc2, "", group, count)


def split_transformers_tower(model: nn.Module, group: Group) -> None:
    """Shard the attention, fuse q, k and v into one matmul, and run the patch embedding as a matmul."""
    if group.world_size > 1:
        found = planner.plan(model, group.world_size)
        attention = found._replace(sharded={path: recipe for path, recipe in found.sharded.items() if recipe.head_dim})
        apply_overrides(attention.overrides(model, "", group, TowerEvents("bench", "stock")))
    for layer in list(model.modules()):
        if set(PROJECTIONS) <= layer._modules.keys():
            fused = _FusedQKV([getattr(layer, name) for name in PROJECTIONS])
            for name in PROJECTIONS:
                getattr(layer, name).forward = fused.next_part
    apply_overrides(patch_embed.plan(model))


def embed_clips_by_matmul(model: nn.Module) -> None:
    """Run each Conv3d patch embedding as a matmul, as vLLM does with or without the shim."""
    for conv in model.modules():
        if isinstance(conv, nn.Conv3d) and conv.kernel_size == conv.stride:
            conv.forward = _PatchMatmul(conv)  # type: ignore[method-assign, assignment]


class _PatchMatmul:
    def __init__(self, conv: nn.Conv3d) -> None:
        self.conv = conv

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[2:] != self.conv.kernel_size:
            return nn.Conv3d.forward(self.conv, x)
        return F.linear(x.flatten(1), self.conv.weight.flatten(1), self.conv.bias)[..., None, None, None]


class _FusedQKV:
    """Three projections in one matmul: the first of their calls computes all three results."""

    def __init__(self, linears: list[Any]) -> None:
        self.widths, self.waiting = [len(linear.weight) for linear in linears], list[torch.Tensor]()
        biases = [
            linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias for linear in linears
        ]
        self.weight, self.bias = torch.cat([linear.weight for linear in linears]), torch.cat(biases)
        for linear, rows in zip(linears, self.weight.split(self.widths)):
            linear.weight.data = rows

    def next_part(self, x: torch.Tensor) -> torch.Tensor:
        self.waiting = self.waiting or list(F.linear(x, self.weight, self.bias).split(self.widths, -1))
        return self.waiting.pop(0)
