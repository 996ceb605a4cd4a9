"""A faster forward for pre-norm transformer blocks.

It keeps the residual stream contiguous (a patch embedding may leave it transposed, which slows
every later add and norm), joins the first residual add with the second LayerNorm, and lets the
MLP's last matrix product do the second add.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from ..analysis import layers, probe
from ..analysis.watch import GLOBAL_HOOKS, is_foreign
from ..changes import Change
from ..splits.linear import ColumnLinear, RowLinear, narrow
from ..splits.sharded_layer import ShardedForward
from .kernels import add_norm, linear_activation, normalize


class Names(NamedTuple):
    norm1: str
    attention: str
    norm2: str
    activation: str


LAYOUTS = (Names("norm1", "attn", "norm2", "act"), Names("layer_norm1", "self_attn", "layer_norm2", "activation_fn"))


class Fusion(NamedTuple):
    """What the trial found for one kind of block."""

    names: Names
    paired: bool  # its forward returns a tuple
    inline_mlp: bool  # its MLP is fc2(activation(fc1(x)))


class _Skipped(NamedTuple):
    """A module whose forward the fused one does not call, as the trial saw it."""

    parent: nn.Module
    name: str
    kinds: tuple[type, ...]  # its class, or that of its shard
    forwards: tuple[Any, ...]  # those classes' forwards
    settings: dict[str, Any]

    @classmethod
    def of(cls, parent: nn.Module, name: str) -> _Skipped:
        module = parent.get_submodule(name)
        if type(module) is nn.Linear:
            kinds = nn.Linear, ColumnLinear, RowLinear
            return cls(parent, name, kinds, tuple(kind.forward for kind in kinds), {})
        return cls(parent, name, (type(module),), (type(module).forward,), probe.settings_of(module))

    def is_unchanged(self) -> bool:
        module: Any = self.parent._modules.get(self.name)
        if type(module) not in self.kinds or type(module).forward not in self.forwards:
            return False
        if module.training or module._forward_hooks or module._forward_pre_hooks:
            return False
        if "forward" in vars(module) and type(module.forward) is not ShardedForward:
            return False
        if any(x is not None and type(x) is not nn.Parameter for x in module._parameters.values()):  # quantized
            return False
        return not self.settings or probe.has_settings(module, self.settings)


class FusedBlock:
    """Stands in for `block.forward`, and hands it every call that the trial does not cover."""

    def __init__(self, block: Any, fusion: Fusion) -> None:
        self.block, self.fusion = block, fusion
        self.defaults, self.settings = layers.parameters_of(block), probe.settings_of(block)
        self.stock_forward, self.parts = type(block).forward, list(block._modules)
        called = (fusion.names.attention, "" if fusion.inline_mlp else "mlp")
        self.skipped = [_Skipped.of(block, name) for name, _ in block.named_children() if name not in called]
        if fusion.inline_mlp:
            self.skipped += [_Skipped.of(block.mlp, name) for name, _ in block.mlp.named_children()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        x = arguments.pop(next(iter(self.defaults)), None)
        if len(arguments) + 1 == len(args) + len(kwargs) and self.can_fuse(x, arguments):
            return self.run_fused(x)
        return type(self.block).forward(self.block, *args, **kwargs)

    def can_fuse(self, x: Any, options: dict[str, Any]) -> bool:
        block = self.block
        if type(x) is not torch.Tensor or x.dim() != 3 or layers.traits(options, self.defaults):
            return False
        if block.training or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            return False
        if any(is_foreign(hook) for table in GLOBAL_HOOKS for hook in table.values()):
            return False
        if type(block).forward is not self.stock_forward or list(block._modules) != self.parts:
            return False
        return probe.has_settings(block, self.settings) and all(part.is_unchanged() for part in self.skipped)

    def run_fused(self, x: torch.Tensor) -> Any:
        parts, names = self.block._modules, self.fusion.names
        x = x.contiguous()
        attended = probe.first(parts[names.attention](normalize(x, parts[names.norm1])))
        mlp, scale = parts["mlp"], _scale(parts.get("ls2"))
        adds_in_product = self.fusion.inline_mlp and type(mlp.fc2) is nn.Linear and scale is None
        carry = mlp.fc2.bias if adds_in_product else None
        x, normed = add_norm(x, attended, parts[names.norm2], _scale(parts.get("ls1")), carry)
        if adds_in_product:
            self._add_mlp_in_its_product(x, normed, mlp)
        else:
            branch = self._inline_mlp(normed, mlp) if self.fusion.inline_mlp else mlp(normed)
            x = x.add_(branch) if scale is None else x.addcmul_(branch, scale)
        return (x,) if self.fusion.paired else x

    def _add_mlp_in_its_product(self, x: torch.Tensor, normed: torch.Tensor, mlp: Any) -> None:
        """`x` already carries fc2's bias."""
        hidden = linear_activation(normed, mlp.fc1, getattr(mlp, self.fusion.names.activation))
        x.view(-1, x.shape[-1]).addmm_(hidden.flatten(0, -2).to(x.dtype), mlp.fc2.weight.t())

    def _inline_mlp(self, normed: torch.Tensor, mlp: Any) -> torch.Tensor:
        with narrow():  # if the MLP is split, its own trial has shown that the activation goes column by column
            return mlp.fc2(linear_activation(normed, mlp.fc1, getattr(mlp, self.fusion.names.activation)))


def _scale(layer_scale: nn.Module | None) -> torch.Tensor | None:
    return None if layer_scale is None else layer_scale._parameters.get("gamma")


def plan(model: nn.Module) -> list[Change]:
    """The forwards to replace: those of blocks for which a trial gives the same output."""
    changes = []
    trials: dict[str, Fusion | None] = {}
    for block in model.modules():
        parts = block._modules
        names = next((n for n in LAYOUTS if {n.norm1, n.attention, n.norm2, "mlp"} <= parts.keys()), None)
        if names is None or not all(isinstance(parts[norm], nn.LayerNorm) for norm in (names.norm1, names.norm2)):
            continue
        try:
            probe.check_known(block)
        except probe.Unfit:
            continue
        key = probe.fingerprint(block)
        if key not in trials:
            trials[key] = _trial(block, names)
        fusion = trials[key]
        if fusion is not None:
            changes.append(Change(block, "forward", FusedBlock(block, fusion)))
    return changes


def _trial(original: nn.Module, names: Names) -> Fusion | None:
    with probe.sandbox():
        try:
            block: Any = probe.twin(original)
            x = probe.noise(2, probe.TOKENS, *getattr(block, names.norm2).normalized_shape)
            _, *options = layers.parameters_of(block).items()
            want = block(x, **{**dict(options), **layers.unread_arguments(block)})
            if isinstance(want, tuple) and len(want) != 1:
                return None
            simple = {"fc1", "fc2", names.activation} <= block.mlp._modules.keys()
            simple = simple and type(block.mlp.fc1) is type(block.mlp.fc2) is nn.Linear
            simple = simple and block.mlp.fc1.out_features == block.mlp.fc2.in_features
            for inline_mlp in (True, False) if simple else (False,):
                fusion = Fusion(names, isinstance(want, tuple), inline_mlp)
                if probe.same(probe.first(FusedBlock(block, fusion).run_fused(x)), probe.first(want)):
                    return fusion
        except Exception:  # some other kind of block, which keeps its forward
            return None
    return None
