"""Finds the strides that torch would give a result, by letting it work on miniatures with the same order of axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .arrays import MOST_CHANNELS


def strides_like(x: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """For `shape`, without gaps, in the order of `x`'s axes. The same axes have the length 1 in both."""
    axes = [(stride, new) for stride, old, new in zip(x.stride(), x.shape, shape) if old > 1]
    return tuple(math.prod(new for inner, new in axes if inner < stride) for stride in x.stride())


def is_dense(x: torch.Tensor) -> bool:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return extent == x.numel() and strides_like(x, x.shape) == x.stride()


def miniature(x: torch.Tensor) -> torch.Tensor:
    """Of a dense tensor. It keeps its channels, and holds no values."""
    shape = [min(size, MOST_CHANNELS) for size in x.shape]
    return x.new_empty_strided(shape, strides_like(x, shape))
