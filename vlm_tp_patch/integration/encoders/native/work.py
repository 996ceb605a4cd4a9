"""What a tower of vLLM's does for its input, seen in one call, and whether sharing the items would be faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ....encoder.cost_model import EFFICIENCY, OUTSIDE
from ....encoder.overrides import Override, overridden
from ....encoder.rates import Rates
from ...compat.layers import is_linear

LAUNCHES = 25  # the host's time for a linear layer and what surrounds it, outside a CUDA graph
MESSAGES = 100  # its time for gathering the weights and agreeing with one peer, in the same unit
GAIN = 0.95  # of stock's time, or else half of its all-reduces: the estimate is no closer than that


class Work(NamedTuple):
    """Per value of the input, but for the first three."""

    towers: tuple[str, ...]  # those that ran
    layers: int
    reductions: int
    tokens: float
    repeated_flops: float  # in the layers that every rank has whole
    sharded_flops: float  # over all ranks
    reduced_bytes: float
    reduced_width: int  # of all the all-reduces together, of which every second follows attention

    def seconds(self, cost: int, rates: Rates) -> tuple[float, float]:
        """For one item on one rank: what stock repeats, and what it shards. Attention is taken to span the item."""
        attention = 2 * (cost * self.tokens) ** 2 * self.reduced_width
        rate = EFFICIENCY * rates.flops
        repeated = self.repeated_flops + OUTSIDE * self.sharded_flops  # norms, residuals and the stem
        return cost * repeated / rate, (cost * self.sharded_flops + attention) / rate

    def gains(self, costs: Sequence[int], shares: Sequence[Sequence[int]], weights: int, rates: Rates) -> bool:
        """`weights` are the bytes that sharing has to gather first. An all-reduce moves twice an all-gather's."""
        repeated, sharded = zip(*(self.seconds(cost, rates) for cost in costs))
        links = self.reductions * rates.latency + 2 * sum(costs) * self.reduced_bytes / rates.bandwidth
        stock = sum(repeated) + sum(sharded) / len(shares) + links
        busiest = max(sum(repeated[item] + sharded[item] for item in share) for share in shares)
        shared = max(busiest, self.layers * LAUNCHES * rates.launch)
        shared += weights / rates.bandwidth + rates.latency + MESSAGES * len(shares) * rates.launch
        return shared < GAIN * stock or shared < stock - links / 2


@contextmanager
def observing(towers: Mapping[str, nn.Module], cost: int) -> Iterator[Callable[[], Work]]:
    """Around a call on `cost` input values, as stock runs it."""
    rows: dict[Any, int] = {}
    homes = {layer: name for name, tower in towers.items() for layer in tower.modules() if is_linear(layer)}

    def counting(layer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            rows[layer] = rows.get(layer, 0) + args[0].shape[:-1].numel()
        return stock(*args, **kwargs)

    def work() -> Work:
        sharded = {layer for layer in rows if getattr(layer, "tp_size", 1) > 1 and "Replicated" not in _kind(layer)}
        reduced = [layer for layer in rows if layer in sharded and getattr(layer, "reduce_results", False)]
        flops = {layer: 2 * count * _inputs(layer) * _outputs(layer) / cost for layer, count in rows.items()}
        return Work(
            tuple(dict.fromkeys(homes[layer] for layer in rows)),
            len(rows),
            len(reduced),
            max(rows.values(), default=0) / cost,
            sum(own for layer, own in flops.items() if layer not in sharded),
            sum(own for layer, own in flops.items() if layer in sharded),
            sum(rows[layer] * layer.output_size * layer.params_dtype.itemsize for layer in reduced) / cost,
            sum(layer.output_size for layer in reduced),
        )

    with overridden([Override(layer, "forward", partial(counting, layer, layer.forward)) for layer in homes]):
        yield work


def _kind(layer: nn.Module) -> str:
    return type(layer).__name__


def _inputs(layer: Any) -> int:
    return int(layer.in_features if isinstance(layer, nn.Linear) else layer.input_size)


def _outputs(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.output_size)
