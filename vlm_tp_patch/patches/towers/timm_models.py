"""The vLLM models whose vision towers come from timm."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...encoder.splits.items import take
from ...encoder.tower import GRAPHED_ITEMS, Tower
from ...hooks.edits import Edits, need
from ...hooks.patch import UNSUPPORTED, NotNeeded
from ...hooks.registry import registry
from ..compat.layers import is_skipped
from ..compat.options import Engine
from . import build as towers


def deepseek_vl2(module: ModuleType, edits: Edits) -> None:
    _split_when_built("deepseek-vl2", need(module, "DeepseekVLV2ForCausalLM"), edits)


def openvla(module: ModuleType, edits: Edits) -> None:
    _split_when_built("openvla", need(module, "OpenVLAForActionPrediction"), edits)


def minicpm_v(module: ModuleType, edits: Edits) -> None:
    if not hasattr(module, "MiniCPMVBaseModel") and hasattr(module, "MiniCPMV"):
        raise NotNeeded("this vLLM has no class for MiniCPM-V 2.0")
    model_class = need(module, "MiniCPMV2_0", "MiniCPMV2")
    need(model_class, "get_vision_hidden_states")
    # Slices come in too many sizes for CUDA graphs.
    _split_when_built("minicpm-v", model_class, edits, graphed_items=0, then=_share_slices)


def _split_when_built(
    patch: str,
    model_class: type,
    edits: Edits,
    graphed_items: int = GRAPHED_ITEMS,
    then: Callable[[Any, Tower], None] | None = None,
) -> None:
    def build(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
        engine = Engine(kwargs.get("vllm_config"))
        if engine.obstacle:
            towers.step_aside(patch, engine, engine.obstacle)
            return original(model, *args, **kwargs)
        vars(model)["patch_vit_for_tp"] = lambda vit, *_, **__: vit  # stock's MLP-only split, where it has one
        original(model, *args, **kwargs)
        del vars(model)["patch_vit_for_tp"]
        found = _timm_towers(model)
        if not found and not any(map(is_skipped, model.children())):
            engine.withdraw_data_mode()
            registry.give_up(patch, UNSUPPORTED, f"{model_class.__name__} has no timm tower")
        elif not found:
            registry.note(patch, f"{patch} has nothing to split: vLLM does not run the tower here")
        for name, vision in found.items():
            tower = towers.split(patch, engine, vision, name, graphed_items)
            if tower and then:
                then(model, tower)

    edits.wrap(model_class, "__init__", build)


def _timm_towers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__module__.startswith("timm.") and hasattr(type(module), "forward_features")
    }


def _share_slices(model: Any, tower: Tower) -> None:
    """Stock calls the tower once for each slice, so the slices are shared out one level higher."""
    stock = model.get_vision_hidden_states

    def get_vision_hidden_states(data: Any) -> torch.Tensor:
        fields = data if isinstance(data, dict) else vars(data)
        slices = fields["pixel_values"]
        if not tower.sharing or len(slices) < 2:
            return stock(data)
        ones = [1] * len(slices)
        own = [name for name in ("pixel_values", "tgt_sizes") if fields.get(name) is not None]

        def encode(items: list[int]) -> torch.Tensor:
            return stock({**fields, **{name: take(fields[name], ones, items) for name in own}})

        return torch.stack(towers.share(tower, [piece.numel() for piece in slices], encode))

    model.get_vision_hidden_states = get_vision_hidden_states
