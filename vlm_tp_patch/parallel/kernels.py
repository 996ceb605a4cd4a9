"""Fused steps of a block: special kernels on CUDA, plain PyTorch anywhere else."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Optional

import torch
from torch import nn

Vector = Optional[torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]
TANH_GELUS = ("GELUTanh", "PytorchGELUTanh")
WIDEST = 8192  # a row has to fit in one program's registers


def add_norm(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    """With s = x + scale * y, returns (s + carry, norm(s)) as new tensors. `x` is contiguous."""
    kernel = _kernel_for(x, norm)
    return kernel(x, y.contiguous(), norm, scale, carry) if kernel else add_norm_plain(x, y, norm, scale, carry)


def linear_activation(x: torch.Tensor, linear: nn.Linear, activation: nn.Module) -> torch.Tensor:
    """cuBLAS can apply GELU inside the product, but only its tanh form."""
    tanh = getattr(activation, "approximate", None) == "tanh" or type(activation).__name__ in TANH_GELUS
    if tanh and x.is_cuda and x.dtype in (torch.float16, torch.bfloat16) and linear.bias is not None:
        flat = torch._addmm_activation(linear.bias, x.flatten(0, -2), linear.weight.t(), use_gelu=True)
        return flat.unflatten(0, x.shape[:-1])
    return activation(linear(x))


def normalize(x: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    kernel = _kernel_for(x, norm)
    return kernel(x, None, norm, None, None)[1] if kernel else _layer_norm(x, norm)


def _layer_norm(x: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    return nn.LayerNorm.forward(norm, x)  # what the kernel computes, so that a trial notices a subclass that differs


def _kernel_for(x: torch.Tensor, norm: nn.LayerNorm) -> Callable[..., Pair] | None:
    fits = x.is_cuda and x.numel() and x.dtype != torch.float64 and x.shape[-1] <= WIDEST
    if fits and tuple(norm.normalized_shape) == x.shape[-1:] and x.device.index == torch.cuda.current_device():
        return _triton_kernel(x.device)
    return None


def add_norm_plain(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    total = x + y if scale is None else torch.addcmul(x, y, scale)
    return (total if carry is None else total + carry), _layer_norm(total, norm)


@functools.cache
def _triton_kernel(device: torch.device) -> Callable[..., Pair] | None:
    """Triton needs a C compiler and a recent GPU, so try it once before relying on it."""
    try:
        from .triton_kernels import add_norm_triton

        x = torch.ones(1, 16, device=device)
        add_norm_triton(x, x, nn.LayerNorm(16, device=device), None, None)
    except Exception as error:
        logging.getLogger("vlm_tp_patch").warning("Triton does not work here, using PyTorch's kernels: %s", error)
        return None
    return add_norm_triton
