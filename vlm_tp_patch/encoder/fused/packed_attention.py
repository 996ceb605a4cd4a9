"""A faster forward for attention among packed patches with rotary positions, as in the Qwen towers.

Stock's rotates in a dozen float32 steps, waits for the GPU to read cu_seqlens, and then attends to one
segment after another.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ...telemetry import shortcuts
from .. import attend
from ..inspect import layers
from ..overrides import Override
from ..validate.guard import ModuleGuard
from ..validate.layer_check import validate_once
from ..validate.tolerances import check_close
from .ops import rotate_in_place

CU_SEQLENS, POSITIONS = "cu_seqlens", "position_embeddings"


class Layout(NamedTuple):
    """The projections and heads of one kind of layer, and the calls that it was validated with."""

    qkv: str
    output: str
    heads: int
    head_dim: int
    traits: frozenset[layers.Trait]


class PackedAttention:
    """The override of `layer.forward`. It falls back to stock for every call that the validation does not cover."""

    def __init__(self, layer: nn.Module, layout: Layout) -> None:
        self.layer, self.layout = layer, layout
        self.defaults, self.guard = layers.parameters_of(layer), ModuleGuard(layer, parts=())  # it calls its parts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        if len(arguments) == len(args) + len(kwargs) and self.can_fuse(arguments):
            shortcuts.took(shortcuts.FUSED_KERNELS)
            return self.run(arguments)
        with attend.intercepting_sdpa():
            return type(self.layer).forward(self.layer, *args, **kwargs)

    def can_fuse(self, arguments: dict[str, Any]) -> bool:
        layer, layout = self.layer, self.layout
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or self.guard.has_changed():
            return False
        if getattr(vars(layer).get("config"), "_attn_implementation", None) not in (None, "sdpa", "eager"):
            return False
        x = arguments.get(next(iter(self.defaults)))
        cu_seqlens, positions = arguments.get(CU_SEQLENS), arguments.get(POSITIONS)
        if x is None or cu_seqlens is None or positions is None:
            return False
        if layers.traits(arguments, self.defaults) - layout.traits:
            return False
        fits = all(table.shape == (len(x), layout.head_dim) and table.device == x.device for table in positions)
        return fits and 0 < len(x) == sum(attend.segments_of(cu_seqlens).keys)

    def run(self, arguments: dict[str, Any]) -> torch.Tensor:
        """Attend within each segment. The input and the output are (tokens, width)."""
        x, layout = arguments[next(iter(self.defaults))], self.layout
        parts: dict[str, Any] = self.layer._modules
        qkv = parts[layout.qkv](x)
        may_overwrite = (
            type(parts[layout.qkv]) is nn.Linear and not parts[layout.qkv]._forward_hooks
        )  # no hook keeps it
        qkv = (qkv if may_overwrite else qkv.clone()).view(1, len(x), 3, layout.heads, layout.head_dim)
        rotate_in_place(qkv[0], *arguments[POSITIONS])
        attended = attend.current()(*qkv.unbind(2), attend.segments_of(arguments[CU_SEQLENS]))
        return parts[layout.output](attended.reshape(len(x), -1))


def plan(model: nn.Module, taken: Collection[nn.Module]) -> list[Override]:
    """Return a forward override for each layer that passes validation and is not `taken` by another override."""
    overrides = []
    verdicts: dict[str, Layout | Unsupported] = {}
    for layer in model.modules():
        if layer in taken or [type(child) for child in layer.children()] != [nn.Linear] * 2:
            continue
        if not {CU_SEQLENS, POSITIONS} <= layers.parameters_of(layer).keys():
            continue
        with suppress(Unsupported):
            layout = validate_once(layer, _find_layout, verdicts)
            overrides.append(Override(layer, "forward", PackedAttention(layer, layout)))
    return overrides


def _find_layout(clone: nn.Module) -> Layout:
    """Return the clone's layout, if the fused forward gives its output on every example without a mask."""
    (qkv,), output, width, heads, examples, _ = layers.dissect(clone)
    examples = [example for example in examples if example[0].keys().isdisjoint(layers.MASKS)]
    defaults = layers.parameters_of(clone)
    traits = frozenset().union(*(layers.traits(arguments, defaults) for arguments, _ in examples))
    fused = PackedAttention(clone, Layout(qkv, output, heads, width // heads, traits))
    for arguments, want in examples:
        check_close(fused.run(arguments), want)
    return fused.layout
