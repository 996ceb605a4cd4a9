"""Pads an MLP's inner width with zeros where cuBLAS would take its slow kernels for it.

The padded weights are made anew in each call. That costs a few percent of what it saves, holds no memory, and leaves
the model's own weights as every loader expects them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..analysis import probe
from ..analysis.watch import hook_tables
from ..attend import noise
from ..swaps import Swap, swapped

ALIGNED, PADDED = 8, 64  # the fast kernels need a multiple of the first
FEWEST_TOKENS = 2048  # below it, copying the weights takes longer than the slow kernels do
TOLERANCE = 2e-3  # allows for TensorFloat-32; a layer that mixes its columns is off by a tenth or more


class Mlp:
    """A module with linear layers `ups`, of one or more runs of the inner width each, and then `down`."""

    def __init__(self, module: nn.Module, ups: Sequence[Any], down: Any) -> None:
        self.module, self.ups, self.down = module, ups, down
        self._hooks = [table for inner in module.modules() if inner is not module for table in hook_tables(inner)]

    @classmethod
    def unaligned(cls, module: nn.Module, is_linear: Callable[[nn.Module], bool]) -> Mlp | None:
        linears: list[Any] = list(filter(is_linear, module.children()))
        if len(linears) < 2 or any(layer.weight.dim() != 2 for layer in linears):
            return None
        downs = [layer for layer in linears if layer.weight.shape[1] % ALIGNED]
        ups = [layer for layer in linears if layer not in downs]
        if len(downs) != 1 or any(layer.weight.shape[0] % downs[0].weight.shape[1] for layer in ups):
            return None
        return cls(module, ups, downs[0])

    def gains(self, x: Any) -> bool:
        """Hooks inside would see the padding."""
        is_large = isinstance(x, torch.Tensor) and x.is_cuda and x.shape[:-1].numel() >= FEWEST_TOKENS
        return is_large and x.element_size() == 2 and self.down.weight.shape[1] % ALIGNED > 0 and not any(self._hooks)

    def padded(self, x: torch.Tensor) -> Any:
        with swapped(self._padding(-self.down.weight.shape[1] % PADDED)):
            return self.stock(x)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def passes_trial(self, like: torch.Tensor) -> bool:
        """With random float32 weights and much padding, on a few tokens shaped as in `like`."""
        weights: list[Swap] = [
            (inner._parameters, name, noise(param.shape, torch.float32, like.device) * param.shape[-1] ** -0.5)
            for inner in self.module.modules()
            for name, param in inner.named_parameters(recurse=False)
        ]
        x = noise((*(min(size, probe.TOKENS) for size in like.shape[:-1]), like.shape[-1]), torch.float32, like.device)
        with swapped(weights):
            wanted = self.stock(x.clone())
            with swapped(self._padding(self.down.weight.shape[1] // 2)):
                return probe.same(self.stock(x), wanted, TOLERANCE)

    def _padding(self, extra: int) -> list[Swap]:
        width = self.down.weight.shape[1]
        swaps = [(self.down._parameters, "weight", F.pad(self.down.weight.data, (0, extra)))]
        for layer in self.ups:
            runs = layer.weight.data.unflatten(0, (-1, width))
            swaps.append((layer._parameters, "weight", F.pad(runs, (0, 0, 0, extra)).flatten(0, 1)))
            if layer.bias is not None:
                swaps.append((layer._parameters, "bias", F.pad(layer.bias.data.view(-1, width), (0, extra)).flatten()))
        return swaps
