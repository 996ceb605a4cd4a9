"""Faster ways through a host's MLP: a width that cuBLAS has fast kernels for, and GELU inside the first product.

The padded weights are made anew in each call. That costs a few percent of what it saves, holds no memory, and leaves
the model's own weights as every loader expects them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported
from .. import pytree
from ..inspect.layers import TOKENS
from ..overrides import Override, overridden
from ..validate.clone import random_weight
from ..validate.guard import ModuleGuard
from ..validate.randomness import noise
from ..validate.tolerances import TF32, check_close
from ..validate.user_hooks import GLOBAL_HOOKS, hook_tables
from .ops import gelu_form, linear_activation

ALIGNED, PADDED = 8, 64  # the fast kernels need a multiple of the first
FEWEST_TOKENS = 2048  # below it, copying the weights takes longer than the slow kernels do
FEWEST_FLOPS = 1e11  # outside a CUDA graph: below it the GPU waits for the host, which has to launch the copies too
LARGE = 1e6  # such an input meets any limit that the MLP puts on its values


class Mlp:
    """A module with linear layers `ups`, of one or more runs of the inner width each, and then `down`."""

    def __init__(self, module: nn.Module, ups: Sequence[Any], down: Any) -> None:
        self.module, self.ups, self.down = module, ups, down
        self.is_tried = self.pads = self.fuses = False
        self.is_unaligned = down.weight.shape[1] % ALIGNED > 0
        gelus = [own for own in module.children() if gelu_form(own) == "tanh"]
        is_plain = [len(own.weight) for own in ups] == [down.weight.shape[1]] and ups[0].bias is not None
        self.gelu = gelus[0] if is_plain and len(gelus) == 1 else None
        self._runs = 1 + sum(len(own.weight) for own in ups) // down.weight.shape[1]
        self._guard = ModuleGuard(module, [name for name, _ in module.named_children()])
        self._children = dict(module._modules)  # the guard lets one nn.Linear replace another, but we hold them
        self._hooks = [table for inner in module.modules() if inner is not module for table in hook_tables(inner)]

    @classmethod
    def of(cls, module: nn.Module, is_linear: Callable[[nn.Module], bool]) -> Mlp | None:
        """If it may gain."""
        linears: list[Any] = list(filter(is_linear, module.children()))
        if len(linears) < 2 or any(layer.weight.dim() != 2 for layer in linears):
            return None
        downs = [layer for layer in linears if layer.weight.shape[1] % ALIGNED] or linears[-1:]
        ups = [layer for layer in linears if layer not in downs]
        if len(downs) != 1 or any(layer.weight.shape[0] % downs[0].weight.shape[1] for layer in ups):
            return None
        mlp = cls(module, ups, downs[0])
        return mlp if mlp.is_unaligned or mlp.gelu else None

    def is_as_found(self) -> bool:
        """Hooks inside would see the padding, or not be called."""
        has_hooks = any(self._hooks) or any(GLOBAL_HOOKS)
        return not (has_hooks or self._guard.has_changed()) and self.module._modules == self._children

    def try_out(self, like: torch.Tensor) -> None:
        """With random float32 weights and much padding, on a few tokens shaped as in `like`."""
        self.is_tried = True
        weights = [
            Override(inner._parameters, name, random_weight(param, like.device))
            for inner in self.module.modules()
            for name, param in inner.named_parameters(recurse=False)
        ]
        x = noise((*(min(size, TOKENS) for size in like.shape[:-1]), like.shape[-1]), device=like.device)
        with overridden(weights):
            wanted = self.stock(x.clone())
            if self.gelu and torch.is_tensor(wanted):
                with suppress(Unsupported):
                    check_close(self._fused(x), wanted, TF32)
                    check_close(self._fused(LARGE * x), self.stock(LARGE * x), TF32)
                    self.fuses = True
            if self.is_unaligned:
                with suppress(Unsupported), overridden(self._padding(self.down.weight.shape[1] // 2)):
                    check_close(self.stock(x), wanted, TF32)
                    self.pads = True

    def prepare(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return a function that runs the MLP on `x`. Up to here nothing is sent, so stock's way is still open."""
        extra = self._extra_columns(x) if self.pads else 0
        padding = self._padding(extra) if extra else []
        with overridden(padding):
            hidden = self._activations(x) if self.fuses else None

        def finish() -> Any:
            with overridden(padding):
                return self.stock(x) if hidden is None else self._project(hidden)

        return finish

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def _fused(self, x: torch.Tensor) -> Any:
        return self._project(self._activations(x))

    def _activations(self, x: torch.Tensor) -> torch.Tensor:
        assert self.gelu
        with torch._C.DisableTorchFunctionSubclass():  # vLLM's parameters would send each step through Python
            return linear_activation(x, self.ups[0], self.gelu)

    def _project(self, hidden: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return pytree.first(self.down(hidden))

    def _extra_columns(self, x: torch.Tensor) -> int:
        tokens, (outputs, width) = x.shape[:-1].numel(), self.down.weight.shape
        if tokens < FEWEST_TOKENS or width % ALIGNED == 0:
            return 0
        is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return -width % PADDED if is_captured or 2 * tokens * outputs * width * self._runs >= FEWEST_FLOPS else 0

    def _padding(self, extra: int) -> list[Override]:
        """By `cat`, which is faster than `pad`, since it writes each value once."""
        down, swaps = self.down.weight.data, []
        width, zeros = down.shape[1], down.new_zeros(extra, len(down))
        for table in (layer._parameters for layer in self.ups):
            for name, param in table.items():
                if param is not None:
                    runs = param.data.split(width)
                    is_alike = runs[0].shape[1:] == zeros.shape[1:] and runs[0].dtype == zeros.dtype
                    fill = zeros if is_alike else runs[0].new_zeros(extra, *runs[0].shape[1:])
                    swaps.append(Override(table, name, torch.cat([piece for run in runs for piece in (run, fill)])))
        return [*swaps, Override(self.down._parameters, "weight", torch.cat([down, zeros.view(-1, extra)], 1))]
