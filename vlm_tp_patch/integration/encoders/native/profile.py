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


@contextmanager
def profiling(towers: Iterable[nn.Module], cost: int) -> Iterator[Callable[[Sequence[torch.Tensor]], TowerProfile]]:
    """Enclose a call on `cost` input values. Afterwards, the yielded function makes a profile from its outputs."""
    rows: Counter[Any] = Counter()  # that each linear layer has seen

    def count(layer: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            rows[layer] += args[0].shape[:-1].numel()
        return stock(*args, **kwargs)

    linears = [layer for tower in towers for layer in tower.modules() if is_linear(layer)]
    with overridden([Override(layer, "forward", partial(count, layer, layer.forward)) for layer in linears]):
        yield partial(_profile, rows, cost)


def _profile(rows: Counter[Any], cost: int, outputs: Sequence[torch.Tensor]) -> TowerProfile:
    """Return the profile. Attention is taken to span the item, and to come before every second all-reduce."""
    tokens = max(rows.values(), default=0) or 1
    sharded = [layer for layer in rows if getattr(layer, "tp_size", 1) > 1 and "Replicated" not in type(layer).__name__]
    reduced = [layer for layer in sharded if getattr(layer, "reduce_results", False)]
    flops = {layer: 2 * count * _num_weights(layer) // tokens for layer, count in rows.items()}
    sharded_flops = sum(flops[layer] for layer in sharded)
    return TowerProfile(
        tokens_per_unit=tokens / cost,
        blocks=len(rows) // LINEARS_PER_BLOCK,
        flops_per_token=sharded_flops,
        flops_per_pair=2 * sum(layer.output_size for layer in reduced),
        width=sum(output.numel() for output in outputs) // tokens,
        replicated_flops_per_token=sum(flops.values()) - sharded_flops,
        all_reduces=len(reduced),
        all_reduce_width=sum(rows[layer] * layer.output_size for layer in reduced) // tokens,
    )


def _num_weights(layer: Any) -> int:
    """Return the size of a linear layer's matrix, over all ranks."""
    return int(layer.weight.numel() if isinstance(layer, nn.Linear) else layer.input_size * layer.output_size)
