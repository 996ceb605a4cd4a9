"""Attention on (items, tokens, heads, head_dim), over each item or over segments of packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..context import scoped
from .validate import tolerances
from .validate.randomness import noise

# vLLM's varlen kernel: (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale).
Kernel = Callable[..., Tensor]


class Segments:
    """Runs of packed tokens that attend only among themselves: the next `queries[i]` see the next `keys[i]`."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int]) -> None:
        self.queries, self.keys = queries, keys
        self._cu_seqlens: Sequence[Tensor] = ()

    @functools.cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """List (count, queries, keys) for neighbours that are equally long, and so can be stacked."""
        return [(len(list(alike)), *lengths) for lengths, alike in groupby(zip(self.queries, self.keys))]

    def cu_seqlens(self, device: torch.device) -> Sequence[Tensor]:
        """Return the queries' and the keys' cumulative lengths."""
        if not self._cu_seqlens:
            table = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
            self._cu_seqlens = torch.tensor(table, dtype=torch.int32, device=device).unbind()
        return self._cu_seqlens


class _Scope(NamedTuple):
    kernel: Kernel | None
    segments: dict[int, tuple[Tensor, Segments]]  # by the id of their cu_seqlens, which is kept alive here


_scope: ContextVar[_Scope | None] = ContextVar("one call of a tower", default=None)
_replacement: ContextVar[Callable[..., Tensor] | None] = ContextVar("attention", default=None)


def one_call(kernel: Kernel | None) -> AbstractContextManager[None]:
    """Scope one call of a tower: packed tokens go to `kernel`, and cu_seqlens is read from the device only once."""
    return scoped(_scope, _Scope(kernel, {}))


def segments_of(cu_seqlens: Tensor) -> Segments:
    scope = _scope.get()
    known = scope.segments if scope else {}
    if id(cu_seqlens) not in known:
        ends = cu_seqlens.tolist()
        lengths = [end - start for start, end in zip(ends, ends[1:])]
        known[id(cu_seqlens)] = cu_seqlens, Segments(lengths, lengths)
    return known[id(cu_seqlens)][1]


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments | None = None, **options: Any) -> Tensor:
    """Attend on (items, tokens, heads, head_dim), with one item if there are `segments`. `options` are SDPA's."""
    if segments is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
    scope = _scope.get()
    if scope and scope.kernel and q.is_cuda and q.shape[2:] == k.shape[2:] == v.shape[2:]:
        if _kernel_is_right(scope.kernel, q.device, q.dtype, q.shape[-1]):
            return _by_kernel(scope.kernel, q, k, v, segments, options.get("scale"))
    return _run_by_run(q, k, v, segments, **options)


def _run_by_run(q: Tensor, k: Tensor, v: Tensor, segments: Segments, **options: Any) -> Tensor:
    runs = segments.runs
    queries = q[0].split([count * length for count, length, _ in runs])
    keys, values = (x[0].split([count * length for count, _, length in runs]) for x in (k, v))
    outputs = [
        attend(*(x.unflatten(0, (count, -1)) for x in (a, b, c)), **options).flatten(0, 1)
        for (count, length, _), a, b, c in zip(runs, queries, keys, values)
        if length
    ]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]


def _by_kernel(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float | None) -> Tensor:
    max_seqlens = max(segments.queries), max(segments.keys)
    return kernel(q[0], k[0], v[0], *segments.cu_seqlens(q.device), *max_seqlens, scale)[None]


@functools.cache
def _kernel_is_right(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Validate `kernel` against torch's attention, on views of one tensor, as the blocks pass them."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    q, k, v = noise((1, 300, 3, 2, head_dim), dtype, device).unbind(2)
    q, segments = q[:, :200], Segments([3, 197], [130, 170])
    try:
        for scale in None, 0.3:
            got, want = _by_kernel(kernel, q, k, v, segments, scale), _run_by_run(q, k, v, segments, scale=scale)
            tolerances.check_close(got, want, tolerances.HALF_KERNELS)
    except Exception:  # it does not serve this GPU or this head size
        return False
    return True


def replaced_by(attention: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Make `current()` return `attention`, which takes the arguments of `attend`."""
    return scoped(_replacement, attention)


def current() -> Callable[..., Tensor]:
    return _replacement.get() or attend


def intercepting_sdpa() -> AbstractContextManager[Any]:
    """Send calls of torch's attention to the replacement as well. That slows every other torch function."""
    return _InterceptSdpa() if _replacement.get() else nullcontext()


class _InterceptSdpa(TorchFunctionMode):
    OPTIONS = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        given = {**dict(zip(("query", "key", "value", *self.OPTIONS), args)), **(kwargs or {})}
        q, k, v = (given.pop(name).transpose(1, 2) for name in ("query", "key", "value"))
        return current()(q, k, v, None, **given).transpose(1, 2)
