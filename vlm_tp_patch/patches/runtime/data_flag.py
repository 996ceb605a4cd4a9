"""Lets `--mm-encoder-tp-mode data` through for the models whose towers are split here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ...hooks.edits import Edits, need
from ...hooks.patch import APPLIED, PENDING, NotNeeded, Unsupported
from ...hooks.registry import registry
from ..compat import encoder_runner
from ..compat.options import Engine

OPTION, DATA_FLAG = "mm_encoder_tp_mode", "supports_multimodal_encoder_tp_data"
OWN_TOWERS = "own-towers"


def tower_patch(class_name: str) -> str | None:
    """The patch that splits the tower of this vLLM model class, if stock has no data mode for it."""
    if class_name.startswith(("TransformersMultiModal", "TransformersForMultimodal")):
        return "transformers-towers"
    return {"DeepseekVLV2ForCausalLM": "deepseek-vl2", "OpenVLAForActionPrediction": "openvla"}.get(class_name)


def encoder_tp_mode(module: ModuleType, edits: Edits) -> None:
    """Edits the answer on its way out of vLLM's on-disk cache. A flag on the class would end up in it."""
    has_option = _has_field(need(import_module("vllm.config"), "MultiModalConfig"), OPTION)
    has_flag = _has_field(need(module, "_ModelInfo"), DATA_FLAG)
    if not has_option and not has_flag:
        raise NotNeeded("this vLLM has no --mm-encoder-tp-mode")
    if not has_option or not has_flag:
        raise Unsupported(f"_ModelInfo has no {DATA_FLAG}" if has_option else f"MultiModalConfig has no {OPTION}")

    def inspect_model_cls(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        info, *rest = original(*args, **kwargs)
        patch = tower_patch(info.architecture)
        if patch is None and info.supports_multimodal and encoder_runner.exists():
            patch = OWN_TOWERS
        if patch and registry.state(patch) in (PENDING, APPLIED) and registry.state("load-check") in (PENDING, APPLIED):
            info = dataclasses.replace(info, **{DATA_FLAG: True})
        return (info, *rest)

    edits.wrap(need(module, "_ModelRegistry"), "inspect_model_cls", inspect_model_cls)


def _has_field(record: Any, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(record))


def take_over(engine: Engine, served_class: type) -> bool:
    """Whether data mode for this class is left to own-towers. The model's code then sees the option as on stock."""
    has_its_own = engine.asks_for_data and getattr(served_class, "supports_encoder_tp_data", False)
    if has_its_own or tower_patch(served_class.__name__) or not getattr(served_class, "supports_multimodal", False):
        return False
    engine.withdraw_data_mode()
    return True


def check_data_mode(engine: Engine, model_class: type, served_class: Callable[[], type]) -> None:
    """The option was accepted before it was known whether the tower's patch would apply."""
    patch = tower_patch(model_class.__name__)
    if patch and registry.state(patch) != APPLIED and not getattr(model_class, "supports_encoder_tp_data", False):
        engine.withdraw_data_mode()
    if engine.asks_for_data and registry.state(OWN_TOWERS) != APPLIED:
        take_over(engine, served_class())
