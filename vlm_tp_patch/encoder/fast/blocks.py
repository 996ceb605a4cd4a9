"""A faster forward for pre-norm transformer blocks.

It keeps the residual stream contiguous (a patch embedding may leave it transposed, which slows
every later add and norm), joins the first residual add with the second LayerNorm, and lets the
MLP's last matrix product do the second add.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from ..analysis import probe
from ..splits.weights import Change
from .kernels import add_norm, linear_activation, normalize


class Names(NamedTuple):
    norm1: str
    attention: str
    norm2: str
    activation: str


LAYOUTS = (Names("norm1", "attn", "norm2", "act"), Names("layer_norm1", "self_attn", "layer_norm2", "activation_fn"))


class FusedBlock:
    """Stands in for `block.forward`, and hands it any call with a mask, another option or a hook to run."""

    def __init__(self, block: Any, names: Names, paired: bool, inline_mlp: bool) -> None:
        self.block, self.names, self.paired, self.inline_mlp = block, names, paired, inline_mlp
        self.options = list(inspect.signature(block.forward).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block, names = self.block, self.names
        given = {**dict(zip(self.options, args)), **kwargs}
        x = given.pop(self.options[0]).contiguous()
        options = any(v is not None and v is not False for k, v in given.items() if k not in _HARMLESS)
        parts = block._modules
        bypassed = (*parts.values(), *parts["mlp"]._modules.values())
        hooked = any(m is not parts[names.attention] and (m._forward_hooks or m._forward_pre_hooks) for m in bypassed)
        if options or hooked or block.training or torch.is_grad_enabled() or torch.is_autocast_enabled():
            return type(block).forward(block, x, **given)

        attended = probe.first(parts[names.attention](normalize(x, parts[names.norm1])))
        mlp, scale1, scale2 = parts["mlp"], _scale(parts.get("ls1")), _scale(parts.get("ls2"))
        in_product = self.inline_mlp and type(mlp.fc2) is nn.Linear and scale2 is None
        x, hidden = add_norm(x, attended, parts[names.norm2], scale1, mlp.fc2.bias if in_product else None)
        if self.inline_mlp:
            hidden = linear_activation(hidden, mlp.fc1, getattr(mlp, names.activation))
        if in_product:
            x.view(-1, x.shape[-1]).addmm_(hidden.flatten(0, -2).to(x.dtype), mlp.fc2.weight.t())
        else:
            branch = mlp.fc2(hidden) if self.inline_mlp else mlp(hidden)
            x = x.add_(branch) if scale2 is None else x.addcmul_(branch, scale2)
        return (x,) if self.paired else x


_HARMLESS = ("output_hidden_states", "return_dict")  # transformers passes them down unread


def _scale(layer_scale: nn.Module | None) -> torch.Tensor | None:
    return None if layer_scale is None else layer_scale._parameters.get("gamma")


def plan(model: nn.Module) -> list[Change]:
    """The forwards to replace: those of blocks for which a trial gives the same output."""
    changes: list[Change] = []
    trials: dict[str, tuple[bool, bool] | None] = {}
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
        found = trials[key]
        if found is not None:
            changes.append((block, "forward", FusedBlock(block, names, *found)))
    return changes


def _trial(original: nn.Module, names: Names) -> tuple[bool, bool] | None:
    with probe.sandbox():
        try:
            block = probe.twin(original)
            x = probe.noise(2, probe.TOKENS, *getattr(block, names.norm2).normalized_shape)
            rest = list(inspect.signature(block.forward).parameters.values())[1:]
            required = {p.name: None for p in rest if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD}
            want = block(x, **required)
            paired = isinstance(want, tuple)
            if paired and len(want) != 1:
                return None
            simple = {"fc1", "fc2", names.activation} <= block.get_submodule("mlp")._modules.keys()
            simple = simple and block.mlp.fc1.out_features == block.mlp.fc2.in_features  # type: ignore[union-attr]
            for inline_mlp in (True, False) if simple else (False,):
                if probe.same(probe.first(FusedBlock(block, names, paired, inline_mlp)(x)), probe.first(want)):
                    return paired, inline_mlp
        except Exception:  # some other kind of block, which keeps its forward
            return None
    return None
