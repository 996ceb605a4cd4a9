"""Triton kernels, imported only on a GPU. ops.py has their PyTorch equivalents."""

import torch
import triton
import triton.language as tl
from torch import nn

from .ops import Pair, Vector


@triton.jit
def _add_norm(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    x, y, scale, carry, weight, bias, residual, normed, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if y is not None:
        branch = tl.load(y + at, inside, 0.0).to(tl.float32)
        if scale is not None:
            branch *= tl.load(scale + column, inside, 0.0).to(tl.float32)
        total += branch
    centred = tl.where(inside, total - tl.sum(total, 0) / WIDTH, 0.0)
    out = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    if weight is not None:
        out *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        out += tl.load(bias + column, inside, 0.0).to(tl.float32)
    if carry is not None:
        total += tl.load(carry + column, inside, 0.0).to(tl.float32)
    if y is not None:
        tl.store(residual + at, total, inside)
    tl.store(normed + at, out, inside)


@triton.jit
def _gelu(x, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # Last block first: the end of the matmul that wrote x is still in the cache.
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count).to(tl.float32)
    # The normal tail by Abramowitz and Stegun 26.2.17, within 7.5e-8: as close as float32's 1 + erf gets.
    t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(value))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))))
    tail = series * tl.exp2(value * value * -0.72134752)
    tl.store(x + at, value * tl.where(value < 0, tail, 1 - tail), at < count)


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    qkv,
    cos,
    sin,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # One token. Its queries' and keys' heads follow each other, and column c turns with column c + HALF.
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (head < 2 * HEADS) & (column < HALF)
    at, angle = qkv + (token * 3 * HEADS + head) * 2 * HALF + column, token * ANGLES + column
    low, high = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    cos_low, cos_high = tl.load(cos + angle, column < HALF), tl.load(cos + angle + (ANGLES - HALF), column < HALF)
    sin_low, sin_high = tl.load(sin + angle, column < HALF), tl.load(sin + angle + (ANGLES - HALF), column < HALF)
    tl.store(at, low * cos_low.to(tl.float32) - high * sin_low.to(tl.float32), inside)
    tl.store(at + HALF, high * cos_high.to(tl.float32) + low * sin_high.to(tl.float32), inside)


def _power_of_2(at_least: int) -> int:
    """Round up to a power of 2. Triton's helper for that takes 7 microseconds a call."""
    return 1 << (at_least - 1).bit_length()


def rotate_triton(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    tokens, _, heads, width = qkv.shape
    rows, columns = _power_of_2(2 * heads), _power_of_2(width // 2)
    _rotate[(tokens,)](qkv, cos, sin, heads, width // 2, cos.shape[1], rows, columns)


def gelu_triton(x: torch.Tensor) -> torch.Tensor:
    """Apply the exact (erf) GELU in place."""
    _gelu[(-(-x.numel() // 2048),)](x, x.numel(), 2048)
    return x


def add_norm_triton(x: torch.Tensor, y: Vector, norm: nn.LayerNorm, scale: Vector, carry: Vector) -> Pair:
    width = x.shape[-1]
    residual, normed = x if y is None else torch.empty_like(x), torch.empty_like(x)
    block = _power_of_2(width)
    _add_norm[(x.numel() // width,)](
        x, y, scale, carry, norm.weight, norm.bias, residual, normed, norm.eps, width, block,
        num_warps=4 if block <= 2048 else 8,
    )  # fmt: skip
    return residual, normed
