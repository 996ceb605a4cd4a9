"""The residual add fused with LayerNorm: a Triton kernel on CUDA, plain PyTorch anywhere else."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Optional

import torch
from torch import nn

Vector = Optional[torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]
WIDEST = 8192  # a row has to fit in one program's registers


def add_norm(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    """With s = x + scale * y, returns (s + carry, norm(s)) as new tensors. `x` is contiguous."""
    if x.is_cuda and x.numel() and x.shape[-1] <= WIDEST and x.dtype == y.dtype != torch.float64:
        kernel = _triton_kernel(x.device)
        if kernel is not None and x.device.index == torch.cuda.current_device():
            return kernel(x, y.contiguous(), norm, scale, carry)
    return add_norm_plain(x, y, norm, scale, carry)


def add_norm_plain(x: torch.Tensor, y: torch.Tensor, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    total = x + y if scale is None else torch.addcmul(x, y, scale)
    return (total if carry is None else total + carry), norm(total)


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
