"""Finds the vision towers and projectors of a Transformers model from its config and structure."""

from __future__ import annotations

from typing import Any

from torch import nn

from .plans import plan_for

PROJECTOR_WORDS = ("projector", "connector", "merger", "adapter", "aligner")


def towers(model: nn.Module) -> list[str]:
    """Return the paths of the outermost submodules that were built from `config.vision_config`."""
    for name, module in model.named_modules():
        hints = plan_for(module)
        if hints and hints.tower:
            return [f"{name}.{hints.tower}".lstrip(".")]
    vision = getattr(getattr(model, "config", None), "vision_config", None)
    found: list[str] = []
    for name, module in model.named_modules():
        if name and vision is not None and _is_tower(module, vision):
            if not any(name.startswith(outer + ".") for outer in found):
                found.append(name)
    return found


def projectors(model: nn.Module, tower: str) -> list[str]:
    """Return the paths of the siblings of `tower` that carry its features to the language model."""
    parent, _, tower_name = tower.rpartition(".")
    return [
        f"{parent}.{name}".lstrip(".")
        for name, _ in model.get_submodule(parent).named_children()
        if name != tower_name and "audio" not in name and any(word in name for word in PROJECTOR_WORDS)
    ]


def _is_tower(module: nn.Module, vision: Any) -> bool:
    config = vars(module).get("config")
    if config is None or type(config) is not type(vision):
        return False
    return any(isinstance(inner, (nn.ModuleList, nn.Sequential)) for inner in module.modules())
