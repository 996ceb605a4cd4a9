"""Fused steps of a block: special kernels on CUDA, plain PyTorch anywhere else."""

from __future__ import annotations

import functools
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import nn

from ...telemetry.log import log

Vector = Optional[torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]
# timm's and transformers' GELU classes, with the value of `approximate` that each computes.
GELUS = {"GELUTanh": "tanh", "PytorchGELUTanh": "tanh", "GELUActivation": "none"}
MAX_NORM_WIDTH = 8192  # a row has to fit in one program's registers


def add_norm(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    """Return (s + carry, norm(s)) as new tensors, where s = x + scale * y. `x` is contiguous (..., width)."""
    if triton := _triton_for_norm(x, norm):
        return triton.add_norm_triton(x, y.contiguous(), norm, scale, carry)
    return add_norm_plain(x, y, norm, scale, carry)


def linear_activation(x: torch.Tensor, linear: Any, activation: nn.Module) -> torch.Tensor:
    """Return activation(linear(x)) without calling `linear`, or a GELU: on a CPU too, so that validation covers it."""
    half, approximate = x.is_cuda and x.dtype in (torch.float16, torch.bfloat16), gelu_approximation(activation)
    if half and approximate == "tanh" and linear.bias is not None:  # cuBLAS applies this one inside the matmul
        flat = torch._addmm_activation(linear.bias, x.flatten(0, -2), linear.weight.t(), use_gelu=True)
        return flat.view(*x.shape[:-1], flat.shape[1])
    hidden = F.linear(x, linear.weight, linear.bias)
    if half and approximate == "none" and (triton := _triton(x)):
        return triton.gelu_triton(hidden.contiguous())
    return activation(hidden) if approximate is None else F.gelu(hidden, approximate=approximate)


def rotate_in_place(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Apply RoPE to q and k, in float32. `qkv`: contiguous (tokens, 3, heads, dim).

    `cos`, `sin`: (tokens, dim), or (tokens, dim / 2) if both halves of a head turn by the same angles.
    """
    if qkv.shape[-1] % 2 == 0 and (triton := _triton(qkv)):
        return triton.rotate_triton(qkv, cos.contiguous(), sin.contiguous())
    return rotate_plain(qkv, cos, sin)


def rotate_plain(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    both = qkv[:, :2].float()
    cos, sin = (table.repeat(1, qkv.shape[-1] // table.shape[1]) for table in (cos, sin))
    low, high = both.chunk(2, -1)
    qkv[:, :2] = both * cos[:, None, None].float() + torch.cat([-high, low], -1) * sin[:, None, None].float()


def gelu_approximation(activation: nn.Module) -> str | None:
    return activation.approximate if type(activation) is nn.GELU else GELUS.get(type(activation).__name__)


def normalize(x: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    triton = _triton_for_norm(x, norm)
    return triton.add_norm_triton(x, None, norm, None, None)[1] if triton else _layer_norm(x, norm)


def _layer_norm(x: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    """Compute what the kernel does, without calling `norm`, so that validation notices a forward that differs."""
    return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _triton_for_norm(x: torch.Tensor, norm: nn.LayerNorm) -> Any:
    return _triton(x) if x.shape[-1] <= MAX_NORM_WIDTH and tuple(norm.normalized_shape) == x.shape[-1:] else None


def add_norm_plain(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    total = x + y if scale is None else torch.addcmul(x, y, scale)
    return (total if carry is None else total + carry), _layer_norm(total, norm)


def _triton(x: torch.Tensor) -> Any:
    """Return the module of Triton kernels if they can take `x`, else None."""
    usable = x.is_cuda and x.numel() and x.dtype != torch.float64 and x.device.index == torch.cuda.current_device()
    return _load_triton(x.device) if usable else None


@functools.cache
def _load_triton(device: torch.device) -> Any:
    """Import the kernels and run one, since Triton needs a C compiler and a recent GPU. Return None if that fails."""
    try:
        from . import triton_ops

        x = torch.ones(1, 16, device=device)
        triton_ops.add_norm_triton(x, x, nn.LayerNorm(16, device=device), None, None)
    except Exception as error:
        log().warning("Triton does not work here, using PyTorch's kernels: %s", error)
        return None
    return triton_ops
