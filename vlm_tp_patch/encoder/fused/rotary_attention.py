"""Speeds up the attention of Qwen-VL's native towers: RoPE turns the queries and keys where the matmul has put them.

vLLM first copies them into a tensor of their own, and the rotation then writes another.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ...telemetry import shortcuts
from .. import pytree
from ..inspect.layers import parameters_of
from ..overrides import overridden
from ..validate.clone import random_weights
from ..validate.guard import ModuleGuard
from ..validate.randomness import noise
from ..validate.tolerances import HALF_KERNELS, is_close
from ..validate.user_hooks import GLOBAL_HOOKS, hook_tables
from .ops import rotate_in_place

PARTS = {"qkv", "apply_rotary_emb", "attn", "proj"}
X, COS, SIN = "x", "rotary_pos_emb_cos", "rotary_pos_emb_sin"
FOR_THE_KERNEL = {"cu_seqlens", "max_seqlen", "sequence_lengths"}
VALIDATION_BOUNDS = 0, 11, 37


class RotaryAttention:
    """A module that runs `qkv`, RoPE, vLLM's attention layer and `proj`, on packed tokens shaped (tokens, 1, width)."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.names = module, list(parameters_of(module))
        self.is_validated = self.fuses = False
        self._guard = ModuleGuard(module, sorted(PARTS))
        self._hooks = [table for part in module.children() for table in hook_tables(part)]

    @classmethod
    def of(cls, module: nn.Module) -> RotaryAttention | None:
        is_alike = module._modules.keys() == PARTS and parameters_of(module).keys() - FOR_THE_KERNEL == {X, COS, SIN}
        return cls(module) if is_alike and hasattr(module.attn, "head_size") else None

    def arguments(self, args: Any, kwargs: Any) -> dict[str, Any] | None:
        """Return a call's arguments by name, if the fused forward covers it. A hook would see the rotation in place."""
        given = {**dict(zip(self.names, args)), **kwargs}
        x, cos, sin = map(given.get, (X, COS, SIN))
        if not (isinstance(x, torch.Tensor) and isinstance(cos, torch.Tensor) and isinstance(sin, torch.Tensor)):
            return None
        angles = len(x), self._head_size // 2
        is_plain = x.dim() == 3 and x.shape[1] == 1 and cos.shape == sin.shape == angles
        if not is_plain or len(given) < len(args) + len(kwargs) or given.get("sequence_lengths") is not None:
            return None
        return None if any(self._hooks) or any(GLOBAL_HOOKS) or self._guard.has_changed() else given

    def validate(self, like: dict[str, Any]) -> None:
        """Set `fuses`, by a run with random weights on a few tokens of the kind that `like` has."""
        self.is_validated = True
        x, cos, tokens = like[X], like[COS], VALIDATION_BOUNDS[-1]
        weights = random_weights(self.module, x.device, keep_dtypes=True)
        angles = 3 * noise((tokens, cos.shape[1]), device=x.device)
        example = {
            **like,
            X: noise((tokens, *x.shape[1:]), device=x.device).to(x.dtype),
            COS: angles.cos().to(cos.dtype),
            SIN: angles.sin().to(cos.dtype),
            "cu_seqlens": like["cu_seqlens"].new_tensor(VALIDATION_BOUNDS),
            "max_seqlen": torch.tensor(tokens, device="cpu"),
        }
        with overridden(weights):
            self.fuses = is_close(self._project(self._attend(example)), self.stock(**example), HALF_KERNELS)

    def prepare(self, arguments: dict[str, Any]) -> Any:
        """Return a function that finishes the call. No collective runs before it, so a fallback is still safe."""
        attended = self._attend(arguments)
        shortcuts.took(shortcuts.FUSED_KERNELS)
        return lambda: self._project(attended)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def _head_size(self) -> int:
        return int(vars(self.module._modules["attn"])["head_size"])

    def _attend(self, arguments: dict[str, Any]) -> torch.Tensor:
        parts: dict[str, Any] = self.module._modules
        x = arguments[X]
        qkv = pytree.first(parts["qkv"](x)).view(1, len(x), 3, -1, self._head_size)
        rotate_in_place(qkv[0], arguments[COS], arguments[SIN])
        options = {name: value for name, value in arguments.items() if name in FOR_THE_KERNEL}
        return parts["attn"](*qkv.unbind(2), **options).reshape(len(x), 1, -1)

    def _project(self, attended: torch.Tensor) -> Any:
        proj: Any = self.module.proj
        return pytree.first(proj(attended))
