"""Faster forms of what precedes the blocks. On a GPU the stock ones cost as much as half a tile."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ...distributed.sync import Unsupported
from ..overrides import Override
from ..validate import probe


class PatchProduct:
    """Stands in for the forward of a convolution whose patches don't overlap: it is one matrix product.

    The product has its channels last. Unless `may_stay`, it is laid out anew, since the caller may take a view of it.
    """

    def __init__(self, conv: nn.Conv2d, may_stay: bool = False) -> None:
        self.conv, self.may_stay, self.tried = conv, may_stay, _geometry(conv)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        conv, (height, width) = self.conv, self.conv.kernel_size
        holds_a_patch = input.dim() == 4 and len(input) and input.shape[2] >= height and input.shape[3] >= width
        if not holds_a_patch or _geometry(conv) != self.tried or not input.is_contiguous():
            return type(conv).forward(conv, input)
        patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
        product = F.linear(patches, conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
        return product if self.may_stay else product.contiguous()


def _geometry(conv: nn.Conv2d) -> tuple[Any, ...]:
    steps = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    return type(conv).forward, type(conv.weight), conv.weight.shape, conv.weight.is_contiguous(), *steps


def _is_one_product(conv: nn.Conv2d) -> bool:
    """The trial, on images that whole patches don't fill."""
    try:
        probe.check_known(conv)
        with probe.sandbox():
            twin: Any = probe.twin(conv)
            x = probe.noise(2, conv.in_channels, 2 * conv.kernel_size[0] + 1, 3 * conv.kernel_size[1] + 2)
            got, want = PatchProduct(twin)(x), twin(x)
            return probe.same(got, want) and got.stride() == want.stride()
    except (Unsupported, RuntimeError):
        return False


def _wants_channels_last(embedding: nn.Module, name: str) -> bool:
    """The trial of the module around the convolution `name`: it has to make the same, contiguous tokens of it."""
    size = getattr(embedding, "img_size", None) or getattr(embedding, "image_size", None)
    if any(isinstance(module, (nn.ModuleList, nn.Sequential)) for module in embedding.modules()):  # a whole tower
        return False
    try:
        probe.check_known(embedding)
        with probe.sandbox():
            twin = probe.twin(embedding)
            conv: Any = twin.get_submodule(name)
            sides = (size, size) if isinstance(size, int) else size or [2 * side for side in conv.kernel_size]
            x = probe.noise(1, conv.in_channels, *sides)
            want = twin(x)
            conv.forward = PatchProduct(conv, may_stay=True)
            got = twin(x)
            return probe.same(got, want) and got.is_contiguous()
    except Exception:  # some other kind of embedding
        return False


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
            (x,), options = args, tuple((name, value) for name, value in given.items() if name != "size")
            matrices = _resizers(tuple(x.shape[2:]), tuple(size), options, x.device, x.dtype)
            if matrices is not None:
                return matrices[0] @ x.contiguous() @ matrices[1]
        return func(*args, **given)


@functools.lru_cache(256)  # a few kilobytes each
def _resizers(
    old: tuple[int, ...], new: tuple[int, ...], options: Any, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The matrices for rows and for columns, if in a trial they give what resizing does."""

    def matrix(before: int, after: int) -> torch.Tensor:
        identity = torch.eye(before, dtype=torch.float64)[None, None]
        return F.interpolate(identity, (after, before), **dict(options))[0, 0]

    try:
        with torch.inference_mode(False), probe.sandbox():
            rows, columns = matrix(old[0], new[0]), matrix(old[1], new[1]).T
            x = probe.noise(1, 2, *old).double()
            if not probe.same(rows @ x @ columns, F.interpolate(x, new, **dict(options))):
                return None
            return rows.to(device, dtype), columns.to(device, dtype)
    except (RuntimeError, ValueError, TypeError, IndexError):  # stock's call says what is wrong
        return None


def plan(model: nn.Module) -> list[Override]:
    changes = []
    for path, module in model.named_modules():
        if type(module) is nn.Conv2d and module.in_channels <= 4:
            plain = module.padding in ((0, 0), "valid") and module.dilation == (1, 1) and module.groups == 1
            if plain and module.kernel_size == module.stride and min(module.stride) >= 8 and _is_one_product(module):
                parent, _, name = path.rpartition(".")
                may_stay = bool(name) and _wants_channels_last(model.get_submodule(parent), name)
                changes.append(Override(module, "forward", PatchProduct(module, may_stay)))
        elif getattr(module, "dynamic_img_size", False) and hasattr(type(module), "_pos_embed"):
            if "_pos_embed" not in vars(module):
                changes.append(Override(module, "_pos_embed", PositionEmbedding(module)))
    return changes
