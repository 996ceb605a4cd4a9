"""A faster forward for attention among packed patches with rotary positions, as in the Qwen towers.

Stock's rotates in a dozen float32 steps, waits for the GPU to read the segments' bounds, and then attends to one
segment after another.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from .. import attend
from ..inspect import layers
from ..overrides import Override
from ..validate.guard import ModuleGuard
from ..validate.layer_check import validate_once
from ..validate.tolerances import check_close
from .ops import rotate_in_place

BOUNDS, POSITIONS = "cu_seqlens", "position_embeddings"


class Layout(NamedTuple):
    """What the trial found for one kind of layer."""

    qkv: str
    output: str
    heads: int
    head_dim: int
    traits: frozenset[layers.Trait]


class PackedAttention:
    """Stands in for `layer.forward`, and hands it every call that the trial does not cover."""

    def __init__(self, layer: nn.Module, layout: Layout) -> None:
        self.layer, self.layout = layer, layout
        self.defaults, self.guard = layers.parameters_of(layer), ModuleGuard(layer, parts=())  # it calls its parts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        if len(arguments) == len(args) + len(kwargs) and self.covers(arguments):
            return self.run(arguments)
        with attend.torchs_too():
            return type(self.layer).forward(self.layer, *args, **kwargs)

    def covers(self, arguments: dict[str, Any]) -> bool:
        layer, layout = self.layer, self.layout
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or self.guard.has_changed():
            return False
        if getattr(vars(layer).get("config"), "_attn_implementation", None) not in (None, "sdpa", "eager"):
            return False
        x, bounds, positions = (arguments.get(name) for name in (next(iter(self.defaults)), BOUNDS, POSITIONS))
        if x is None or bounds is None or positions is None or layers.traits(arguments, self.defaults) - layout.traits:
            return False
        fits = all(table.shape == (len(x), layout.head_dim) and table.device == x.device for table in positions)
        return fits and 0 < len(x) == sum(attend.segments_of(bounds).keys)

    def run(self, arguments: dict[str, Any]) -> torch.Tensor:
        x, layout = arguments[next(iter(self.defaults))], self.layout
        parts: dict[str, Any] = self.layer._modules
        qkv = parts[layout.qkv](x)
        is_ours = type(parts[layout.qkv]) is nn.Linear and not parts[layout.qkv]._forward_hooks  # no hook keeps it
        qkv = (qkv if is_ours else qkv.clone()).view(1, len(x), 3, layout.heads, layout.head_dim)
        rotate_in_place(qkv[0], *arguments[POSITIONS])
        attended = attend.current()(*qkv.unbind(2), attend.segments_of(arguments[BOUNDS]))
        return parts[layout.output](attended.reshape(len(x), -1))


def plan(model: nn.Module, taken: Collection[nn.Module]) -> list[Override]:
    """The forwards to replace, of layers that are not `taken` by another change."""
    changes = []
    trials: dict[str, Layout | Unsupported] = {}
    for layer in model.modules():
        if layer in taken or [type(child) for child in layer.children()] != [nn.Linear] * 2:
            continue
        if not {BOUNDS, POSITIONS} <= layers.parameters_of(layer).keys():
            continue
        with suppress(Unsupported):
            layout = validate_once(layer, _find_layout, trials)
            changes.append(Override(layer, "forward", PackedAttention(layer, layout)))
    return changes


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
