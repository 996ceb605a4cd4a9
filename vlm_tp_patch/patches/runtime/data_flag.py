"""Lets `--mm-encoder-tp-mode data` through for the models whose towers are split here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...hooks.edits import Edits, need
from ...hooks.patch import APPLIED, PENDING, NotNeeded, Unsupported
from ...hooks.registry import registry, source_of
from ..compat.options import Engine

DATA_FLAG = "supports_multimodal_encoder_tp_data"


def tower_patch(class_name: str) -> str | None:
    """The patch that splits the tower of this vLLM model class, if stock has no data mode for it."""
    if class_name.startswith(("TransformersMultiModal", "TransformersForMultimodal")):
        return "transformers-towers"
    return {"DeepseekVLV2ForCausalLM": "deepseek-vl2", "OpenVLAForActionPrediction": "openvla"}.get(class_name)


def encoder_tp_mode(module: ModuleType, edits: Edits) -> None:
    """Edits the answer on its way out of vLLM's on-disk cache. A flag on the class would end up in it."""
    if "mm_encoder_tp_mode" not in source_of("vllm.engine.arg_utils"):
        raise NotNeeded("this vLLM has no --mm-encoder-tp-mode")
    if DATA_FLAG not in {field.name for field in dataclasses.fields(need(module, "_ModelInfo"))}:
        raise Unsupported(f"_ModelInfo has no {DATA_FLAG}")

    def inspect_model_cls(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        info, *rest = original(*args, **kwargs)
        patch = tower_patch(info.architecture)
        if patch and registry.state(patch) in (PENDING, APPLIED) and registry.state("load-check") in (PENDING, APPLIED):
            info = dataclasses.replace(info, **{DATA_FLAG: True})
        return (info, *rest)

    edits.wrap(need(module, "_ModelRegistry"), "inspect_model_cls", inspect_model_cls)


def check_data_mode(engine: Engine, model_class: type) -> None:
    """The option was accepted before it was known whether the tower's patch would apply."""
    patch = tower_patch(model_class.__name__)
    if patch and registry.state(patch) != APPLIED and not getattr(model_class, "supports_encoder_tp_data", False):
        engine.withdraw_data_mode()
