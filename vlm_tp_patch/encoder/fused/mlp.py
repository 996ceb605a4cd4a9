"""Speeds up vLLM's native MLPs: pads the width for cuBLAS's fast kernels, and fuses GELU into the first matmul.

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
from ...telemetry import shortcuts
from .. import pytree
from ..inspect.layers import TOKENS
from ..overrides import Override, overridden
from ..validate.clone import random_weights
from ..validate.guard import ModuleGuard
from ..validate.randomness import noise
from ..validate.tolerances import TF32, check_close
from ..validate.user_hooks import GLOBAL_HOOKS, hook_tables
from .ops import gelu_approximation, linear_activation

ALIGNED, PADDED = 8, 64  # the fast kernels need a multiple of the first
MIN_TOKENS = 2048  # below it, copying the weights takes longer than the slow kernels do
MIN_FLOPS = 1e11  # outside a CUDA graph: below it the GPU waits for the CPU, which has to launch the copies too
LARGE = 1e6  # such an input meets any limit that the MLP puts on its values


class Mlp:
    """A module with linear layers `ups`, then `down`. An up layer may hold several projections, such as gate and up."""

    def __init__(self, module: nn.Module, ups: Sequence[Any], down: Any) -> None:
        self.module, self.ups, self.down = module, ups, down
        self.is_validated = self.pads = self.fuses = False
        self.is_unaligned = down.weight.shape[1] % ALIGNED > 0
        gelus = [child for child in module.children() if gelu_approximation(child) == "tanh"]
        is_plain = [len(up.weight) for up in ups] == [down.weight.shape[1]] and ups[0].bias is not None
        self.gelu = gelus[0] if is_plain and len(gelus) == 1 else None
        self._matmuls = 1 + sum(len(up.weight) for up in ups) // down.weight.shape[1]
        self._guard = ModuleGuard(module, [name for name, _ in module.named_children()])
        self._children = dict(module._modules)  # the guard lets one nn.Linear replace another, but we hold them
        self._gelu_attributes = set(vars(self.gelu)) if self.gelu else None
        self._hooks = [table for inner in module.modules() if inner is not module for table in hook_tables(inner)]

    @classmethod
    def of(cls, module: nn.Module, is_linear: Callable[[nn.Module], bool]) -> Mlp | None:
        """Return `module` as an Mlp, if it is one that padding or a fused GELU may speed up."""
        linears: list[Any] = list(filter(is_linear, module.children()))
        if len(linears) < 2 or any(layer.weight.dim() != 2 for layer in linears):
            return None
        downs = [layer for layer in linears if layer.weight.shape[1] % ALIGNED] or linears[-1:]
        ups = [layer for layer in linears if layer not in downs]
        if len(downs) != 1 or any(layer.weight.shape[0] % downs[0].weight.shape[1] for layer in ups):
            return None
        mlp = cls(module, ups, downs[0])
        return mlp if mlp.is_unaligned or mlp.gelu else None

    def is_unchanged(self) -> bool:
        """Tell whether the validation still holds. Hooks inside would see the padding, or not be called."""
        if any(self._hooks) or any(GLOBAL_HOOKS) or self._guard.has_changed() or self.module._modules != self._children:
            return False
        return self.gelu is None or vars(self.gelu).keys() == self._gelu_attributes

    def validate(self, like: torch.Tensor) -> None:
        """Set `fuses` and `pads`, by runs with random float32 weights on a few tokens shaped as in `like`."""
        self.is_validated = True
        weights = random_weights(self.module, like.device)
        x = noise((*(min(size, TOKENS) for size in like.shape[:-1]), like.shape[-1]), device=like.device)
        with overridden(weights):
            wanted = self.stock(x.clone())
            if self.gelu and torch.is_tensor(wanted):
                with suppress(Unsupported):
                    check_close(self._fused(x), wanted, TF32)
                    check_close(self._fused(LARGE * x), self.stock(LARGE * x), TF32)
                    self.fuses = True
            if self.is_unaligned:
                padding = self._padding(self.down.weight.shape[1] // 2)  # much, so that any effect shows
                with suppress(Unsupported), overridden(padding):
                    check_close(self.stock(x), wanted, TF32)
                    self.pads = True

    def prepare(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return a function that runs the MLP on `x`. No collective runs before it, so a fallback is still safe."""
        extra = self._extra_columns(x) if self.pads else 0
        padding = self._padding(extra) if extra else []
        with overridden(padding):
            hidden = self._activations(x) if self.fuses else None
        if padding or self.fuses:
            shortcuts.took(shortcuts.FUSED_KERNELS)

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
        if tokens < MIN_TOKENS or width % ALIGNED == 0:
            return 0
        is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return -width % PADDED if is_captured or 2 * tokens * outputs * width * self._matmuls >= MIN_FLOPS else 0

    def _padding(self, extra: int) -> list[Override]:
        """Return weights with `extra` zero columns in each projection. `cat` writes each value once, unlike `pad`."""
        down, padded = self.down.weight.data, []
        width, zeros = down.shape[1], down.new_zeros(extra, len(down))
        for table in (layer._parameters for layer in self.ups):
            for name, param in table.items():
                if param is not None:
                    parts = param.data.split(width)
                    is_alike = parts[0].shape[1:] == zeros.shape[1:] and parts[0].dtype == zeros.dtype
                    fill = zeros if is_alike else parts[0].new_zeros(extra, *parts[0].shape[1:])
                    padded.append(Override(table, name, torch.cat([piece for part in parts for piece in (part, fill)])))
        return [*padded, Override(self.down._parameters, "weight", torch.cat([down, zeros.view(-1, extra)], 1))]
