"""Patch and position embeddings as matmuls. On a GPU, stock's cost as much as half a tile."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ...distributed.sync import Unsupported
from ..overrides import Override, apply_overrides
from ..validate.guard import ModuleGuard
from ..validate.layer_check import validate_once
from ..validate.randomness import cpu_sandbox, noise
from ..validate.tolerances import check_close


class PatchMatmul:
    """The forward override of a convolution whose patches don't overlap, which makes it one matmul.

    The matmul's output has its channels last. Unless `channels_last`, it is made contiguous: the caller may view it.
    """

    def __init__(self, conv: nn.Conv2d, channels_last: bool = False) -> None:
        self.conv, self.channels_last = conv, channels_last
        self.guard, self.weight_layout = ModuleGuard(conv, parts=()), _layout(conv.weight)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        conv, (height, width) = self.conv, self.conv.kernel_size
        holds_a_patch = input.dim() == 4 and len(input) and input.shape[2] >= height and input.shape[3] >= width
        has_changed = self.guard.has_changed() or _layout(conv.weight) != self.weight_layout
        if has_changed or not holds_a_patch or not input.is_contiguous():
            return type(conv).forward(conv, input)
        patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
        output = F.linear(patches, conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
        return output if self.channels_last else output.contiguous()


def _layout(weight: torch.Tensor) -> tuple[Any, ...]:
    return type(weight), weight.shape, weight.is_contiguous()


def _check_matmul(clone: nn.Conv2d) -> None:
    """Compare the matmul with the convolution, on images that are no multiple of the patch size."""
    x = noise((2, clone.in_channels, 2 * clone.kernel_size[0] + 1, 3 * clone.kernel_size[1] + 2))
    got, want = PatchMatmul(clone)(x), clone(x)
    check_close(got, want)
    if got.stride() != want.stride():
        raise Unsupported("its output has another memory layout")


def _check_channels_last(clone: nn.Module, name: str) -> None:
    """Check that a patch embedding makes the same, contiguous tokens if its convolution `name` has channels last."""
    size = getattr(clone, "img_size", None) or getattr(clone, "image_size", None)
    conv: Any = clone.get_submodule(name)
    sides = (size, size) if isinstance(size, int) else size or [2 * side for side in conv.kernel_size]
    x = noise((1, conv.in_channels, *sides))
    want = clone(x)
    apply_overrides([Override(conv, "forward", PatchMatmul(conv, channels_last=True))])
    got = clone(x)
    check_close(got, want)
    if not got.is_contiguous():
        raise Unsupported("its tokens are not contiguous")


def _validated_matmul(model: nn.Module, path: str, conv: nn.Conv2d) -> PatchMatmul:
    """Return the override for `conv`, with channels last if its parent allows that. Raises Unsupported."""
    validate_once(conv, _check_matmul, {})
    parent, _, name = path.rpartition(".")
    embedding = model.get_submodule(parent)
    is_tower = any(isinstance(module, (nn.ModuleList, nn.Sequential)) for module in embedding.modules())
    if name and not is_tower:
        with suppress(Unsupported):
            validate_once(embedding, functools.partial(_check_channels_last, name=name), {})
            return PatchMatmul(conv, channels_last=True)
    return PatchMatmul(conv)


class PositionEmbedding:
    """The override of timm's `_pos_embed`, which resizes the embedding on every call."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _ResizeByMatmuls():
            return type(self.model)._pos_embed(self.model, *args, **kwargs)


class _ResizeByMatmuls(TorchFunctionMode):
    """Resizes by two matmuls, as it is linear and separable. PyTorch's antialiasing goes channel by channel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = kwargs or {}
        size = given.get("size")
        if func is F.interpolate and given.get("antialias") and isinstance(size, (list, tuple)) and len(size) == 2:
            (x,), options = args, tuple((name, value) for name, value in given.items() if name != "size")
            matrices = _resizers(tuple(x.shape[2:]), tuple(size), options, x.device, x.dtype)
            if matrices is not None:
                return matrices[0] @ x.contiguous() @ matrices[1]
        return func(*args, **given)


@functools.lru_cache(256)  # a few kilobytes each
def _resizers(
    old: tuple[int, ...], new: tuple[int, ...], options: Any, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the matrices that resize rows and columns, or None if they fail validation."""

    def matrix(before: int, after: int) -> torch.Tensor:
        identity = torch.eye(before, dtype=torch.float64)[None, None]
        return F.interpolate(identity, (after, before), **dict(options))[0, 0]

    try:
        with torch.inference_mode(False), cpu_sandbox():
            rows, columns = matrix(old[0], new[0]), matrix(old[1], new[1]).T
            x = noise((1, 2, *old)).double()
            check_close(rows @ x @ columns, F.interpolate(x, new, **dict(options)))
            return rows.to(device, dtype), columns.to(device, dtype)
    except (Unsupported, RuntimeError, ValueError, TypeError, IndexError):  # stock's call reports a bad argument
        return None


def plan(model: nn.Module) -> list[Override]:
    """Return overrides for the patch embedding's convolution and for timm's resizing of the position embedding."""
    overrides = []
    for path, module in model.named_modules():
        if type(module) is nn.Conv2d and module.in_channels <= 4:
            plain = module.padding in ((0, 0), "valid") and module.dilation == (1, 1) and module.groups == 1
            if plain and module.kernel_size == module.stride and min(module.stride) >= 8:
                with suppress(Unsupported):
                    overrides.append(Override(module, "forward", _validated_matmul(model, path, module)))
        elif getattr(module, "dynamic_img_size", False) and hasattr(type(module), "_pos_embed"):
            if "_pos_embed" not in vars(module):
                overrides.append(Override(module, "_pos_embed", PositionEmbedding(module)))
    return overrides
