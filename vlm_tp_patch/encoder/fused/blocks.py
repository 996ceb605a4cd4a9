"""A faster forward for pre-norm transformer blocks.

It keeps the residual stream contiguous (a patch embedding may leave it transposed, which slows
every later add and norm), fuses the first residual add with the second LayerNorm, and lets the
MLP's last matmul do the second add.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ...telemetry import shortcuts
from .. import pytree
from ..inspect import layers
from ..overrides import Override
from ..strategies.tensor_parallel.linear import local_columns
from ..validate.guard import ModuleGuard
from ..validate.layer_check import validate_once
from ..validate.randomness import noise
from ..validate.tolerances import check_close
from .ops import add_norm, linear_activation, normalize

Example = tuple[torch.Tensor, layers.Arguments]  # a block's tokens and its other arguments


class Names(NamedTuple):
    norm1: str
    attention: str
    norm2: str


class MlpNames(NamedTuple):
    first: str
    activation: str
    last: str


LAYOUTS = (Names("norm1", "attn", "norm2"), Names("layer_norm1", "self_attn", "layer_norm2"))
MLP_LAYOUTS = (
    MlpNames("fc1", "act", "fc2"),
    MlpNames("fc1", "activation_fn", "fc2"),
    MlpNames("linear_fc1", "act_fn", "linear_fc2"),
)


class Fusion(NamedTuple):
    """How to fuse one kind of block, as found by its validation."""

    names: Names
    returns_tuple: bool
    inline_mlp: MlpNames | None  # if its MLP is last(activation(first(x)))
    packed_traits: frozenset[layers.Trait]  # for packed tokens, the kinds of options that it hands to its attention


class FusedBlock:
    """The override of `block.forward`. It falls back to stock for every call that the validation does not cover."""

    def __init__(self, block: Any, fusion: Fusion) -> None:
        self.block, self.fusion = block, fusion
        self.defaults = layers.parameters_of(block)
        called = (fusion.names.attention, "" if fusion.inline_mlp else "mlp")
        inlined = [name for name, _ in block.named_children() if name not in called]
        if fusion.inline_mlp:
            inlined += [f"mlp.{name}" for name, _ in block.mlp.named_children()]
        self.guard = ModuleGuard(block, inlined)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        x = arguments.pop(next(iter(self.defaults)), None)
        if len(arguments) + 1 == len(args) + len(kwargs) and self.can_fuse(x, arguments):
            shortcuts.took(shortcuts.FUSED_KERNELS)
            return self.run_fused(x, arguments)
        return type(self.block).forward(self.block, *args, **kwargs)

    def can_fuse(self, x: Any, options: dict[str, Any]) -> bool:
        packed_traits = self.fusion.packed_traits
        if type(x) is not torch.Tensor or x.dim() != (2 if packed_traits else 3):
            return False
        if layers.traits(options, self.defaults) - packed_traits:
            return False
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            return False
        return not self.guard.has_changed() and self.guard.can_inline_parts()

    def run_fused(self, x: torch.Tensor, options: dict[str, Any]) -> Any:
        """Run the block on `x`: (items, tokens, width), or (tokens, width) if packed."""
        parts, names, inline = self.block._modules, self.fusion.names, self.fusion.inline_mlp
        x, options = x.contiguous(), options if self.fusion.packed_traits else {}
        attended = pytree.first(parts[names.attention](normalize(x, parts[names.norm1]), **options))
        mlp, scale = parts["mlp"], _scale(parts.get("ls2"))
        steps = [mlp._modules[name] for name in inline or ()]
        adds_in_matmul = steps and type(steps[-1]) is nn.Linear and scale is None
        carry = steps[-1].bias if adds_in_matmul else None
        x, normed = add_norm(x, attended, parts[names.norm2], _scale(parts.get("ls1")), carry)
        del attended
        if adds_in_matmul:
            _add_mlp_in_matmul(x, normed, *steps)
        else:
            branch = _inline_mlp(normed, *steps) if steps else mlp(normed)
            x = x.add_(branch) if scale is None else x.addcmul_(branch, scale)
        return (x,) if self.fusion.returns_tuple else x


def _add_mlp_in_matmul(x: torch.Tensor, normed: torch.Tensor, first: Any, activation: Any, last: Any) -> None:
    """Add the MLP's output to `x` in place, inside the last matmul. `x` already includes that layer's bias."""
    hidden = linear_activation(normed, first, activation)
    x.view(-1, x.shape[-1]).addmm_(hidden.flatten(0, -2).to(x.dtype), last.weight.t())


def _inline_mlp(normed: torch.Tensor, first: Any, activation: Any, last: Any) -> torch.Tensor:
    with local_columns():  # if the MLP is sharded, its validation has shown that the activation is elementwise
        return last(linear_activation(normed, first, activation))


def _scale(layer_scale: nn.Module | None) -> torch.Tensor | None:
    return None if layer_scale is None else layer_scale._parameters.get("gamma")


def plan(model: nn.Module) -> list[Override]:
    """Return a forward override for each block that passes validation."""
    overrides = []
    verdicts: dict[str, Fusion | Unsupported] = {}
    for block in model.modules():
        parts = block._modules
        names = next((n for n in LAYOUTS if {n.norm1, n.attention, n.norm2, "mlp"} <= parts.keys()), None)
        if names is None or not all(isinstance(parts[norm], nn.LayerNorm) for norm in (names.norm1, names.norm2)):
            continue
        with suppress(Unsupported):
            fusion = validate_once(block, partial(_find_fusion, names=names), verdicts)
            overrides.append(Override(block, "forward", FusedBlock(block, fusion)))
    return overrides


def _find_fusion(clone: Any, names: Names) -> Fusion:
    """Return the first fusion that gives the clone's output, with an inlined MLP if possible."""
    calls, packed_traits = _example_calls(clone, names)
    wanted = [clone(x, **options) for x, options in calls]
    returns_tuple = isinstance(wanted[0], tuple)
    if returns_tuple and len(wanted[0]) != 1:
        raise Unsupported("it returns more than its tokens")
    for inline_mlp in *filter(partial(_has_plain_mlp, clone), MLP_LAYOUTS), None:
        fused = FusedBlock(clone, Fusion(names, returns_tuple, inline_mlp, packed_traits))
        with suppress(Unsupported):
            for call, want in zip(calls, wanted):
                check_close(pytree.first(fused.run_fused(*call)), pytree.first(want))
            return fused.fusion
    raise Unsupported("it is not a pre-norm block")


def _example_calls(block: nn.Module, names: Names) -> tuple[list[Example], frozenset[layers.Trait]]:
    """Return the calls to validate a block with, and their `Fusion.packed_traits`."""
    defaults, unread = layers.parameters_of(block), layers.unread_arguments(block)
    tokens, *options = defaults
    (width,) = getattr(block, names.norm2).normalized_shape
    if "cu_seqlens" not in defaults:
        plain = {name: defaults[name] for name in options}
        return [(noise((2, layers.TOKENS, width)), {**plain, **unread})], frozenset()
    heads = max(map(layers.heads_of, block.modules()))
    examples = layers.example_calls(list(defaults), width, heads, width // heads)
    calls = [(arguments.pop(tokens), {**arguments, **unread}) for arguments in examples]
    return calls, frozenset().union(*(layers.traits(arguments, defaults) for _, arguments in calls))


def _has_plain_mlp(block: Any, names: MlpNames) -> bool:
    first, activation, last = map(block.mlp._modules.get, names)
    return type(first) is type(last) is nn.Linear and first.out_features == last.in_features and activation is not None
