"""Counts the arithmetic and the all-reduces in one call of vLLM's sharded towers, for the cost model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ....encoder.cost_model import TowerProfile
from ....encoder.overrides import Override, overridden
from ...compat.layers import is_linear

LINEARS_PER_BLOCK = 4
ATTENTION = "MMEncoderAttention"


@contextmanager
def profiling(towers: Iterable[nn.Module], cost: int) -> Iterator[Callable[[Sequence[torch.Tensor]], TowerProfile]]:
    """Enclose a call on `cost` input values. Afterwards, the yielded function makes a profile from its outputs."""
    rows: Counter[Any] = Counter()  # that each linear layer has seen
    segments: dict[nn.Module, int] = {}  # of each attention layer's cu_seqlens

    def count(layer: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            rows[layer] += args[0].shape[:-1].numel()
        return stock(*args, **kwargs)

    def count_segments(layer: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("cu_seqlens"), torch.Tensor):
            segments[layer] = len(kwargs["cu_seqlens"]) - 1
        return stock(*args, **kwargs)

    layers = [layer for tower in towers for layer in tower.modules()]
    counters = [(layer, count) for layer in layers if is_linear(layer)]
    counters += [(layer, count_segments) for layer in layers if type(layer).__name__ == ATTENTION]
    with overridden([Override(layer, "forward", partial(each, layer, layer.forward)) for layer, each in counters]):
        yield partial(_profile, rows, segments, cost)


def _profile(rows: Counter[Any], segments: dict[Any, int], cost: int, outputs: Sequence[torch.Tensor]) -> TowerProfile:
    """Return the profile. Attention is taken to come before every second all-reduce.

    It spans the item in the layers that have the fewest segments. The others have windows, which cost next to nothing.
    """
    counts = list(segments.values()) or [1]
    share_without_windows = counts.count(min(counts)) / len(counts)
    tokens = max(rows.values(), default=0) or 1
    sharded = [layer for layer in rows if getattr(layer, "tp_size", 1) > 1 and "Replicated" not in type(layer).__name__]
    reduced = [layer for layer in sharded if getattr(layer, "reduce_results", False)]
    flops = {layer: 2 * count * _num_weights(layer) // tokens for layer, count in rows.items()}
    sharded_flops = sum(flops[layer] for layer in sharded)
    return TowerProfile(
        tokens_per_unit=tokens / cost,
        blocks=len(rows) // LINEARS_PER_BLOCK,
        flops_per_token=sharded_flops,
        flops_per_pair=round(2 * share_without_windows * sum(layer.output_size for layer in reduced)),
        width=sum(output.numel() for output in outputs) // tokens,
        replicated_flops_per_token=sum(flops.values()) - sharded_flops,
        all_reduces=len(reduced),
        all_reduce_width=sum(rows[layer] * layer.output_size for layer in reduced) // tokens,
    )


def _num_weights(layer: Any) -> int:
    """Return the size of a linear layer's matrix, over all ranks."""
    return int(layer.weight.numel() if isinstance(layer, nn.Linear) else layer.input_size * layer.output_size)
