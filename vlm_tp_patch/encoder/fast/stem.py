"""Faster forms of what precedes the blocks. On a GPU the stock ones cost as much as half a tile."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..splits.weights import Change


class PatchProduct:
    """Stands in for the forward of a convolution whose patches don't overlap: it is one matrix product."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.conv = conv

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        conv, (height, width) = self.conv, self.conv.kernel_size
        if x.dim() != 4 or not x.numel():
            return type(conv).forward(conv, x)
        patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
        return F.linear(patches, conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


class PositionEmbedding:
    """Stands in for timm's `_pos_embed`, which resizes the embedding on every call."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _ResizeByProducts():
            return type(self.model)._pos_embed(self.model, *args, **kwargs)


class _ResizeByProducts(TorchFunctionMode):
    """Resizing is linear and separable. PyTorch's antialiasing kernel goes through the channels one by one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = kwargs or {}
        size = given.get("size")
        if func is F.interpolate and given.get("antialias") and isinstance(size, (list, tuple)) and len(size) == 2:
            (x,), how = args, (given["mode"], given.get("align_corners"))
            rows, columns = (_resizer(x.shape[2 + i], size[i], *how, x.device, x.dtype) for i in (0, 1))
            return rows @ x.contiguous() @ columns.T
        return func(*args, **given)


@functools.cache  # a few kilobytes each, and CUDA graphs keep reading them
def _resizer(old: int, new: int, mode: str, corners: Any, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        identity = torch.eye(old, dtype=torch.float64, device="cpu")[None, None]
        return F.interpolate(identity, (new, old), mode=mode, align_corners=corners, antialias=True)[0, 0].to(
            device, dtype
        )


def plan(model: nn.Module) -> list[Change]:
    changes: list[Change] = []
    for module in model.modules():
        if type(module) is nn.Conv2d and module.in_channels <= 4 and "forward" not in vars(module):
            plain = module.padding in ((0, 0), "valid") and module.dilation == (1, 1) and module.groups == 1
            if plain and module.kernel_size == module.stride and min(module.stride) >= 8:
                changes.append((module, "forward", PatchProduct(module)))
        elif getattr(module, "dynamic_img_size", False) and hasattr(type(module), "_pos_embed"):
            changes.append((module, "_pos_embed", PositionEmbedding(module)))
    return changes
