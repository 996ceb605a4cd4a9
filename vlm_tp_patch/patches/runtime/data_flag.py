"""Keeps vLLM's options, caches and saved files in step with split towers."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ... import __version__
from ...hooks.edits import Edits, need
from ...hooks.patch import APPLIED, PENDING, NotNeeded, Unsupported
from ...hooks.registry import registry, source_of
from ..compat.communicator import Engine, lookup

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


def compile_cache(module: ModuleType, edits: Edits) -> None:
    if "cache_dir" not in source_of("vllm.compilation.backends"):
        raise NotNeeded("this vLLM has no compile cache")

    def cache_key(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        stock = original(config, *args, **kwargs)
        if lookup(config, "model_config.multimodal_config") is None:
            return stock
        ours = repr((__version__, registry.settings.mode, registry.settings.skip))
        if isinstance(stock, dict):
            return {**stock, "vlm_tp_patch": ours}
        return hashlib.sha256((stock + ours).encode()).hexdigest()[: len(stock)]

    config_class = need(module, "VllmConfig")
    edits.wrap(config_class, need(config_class, "compile_factors", "compute_hash").__name__, cache_key)


def sharded_state(module: ModuleType, edits: Edits) -> None:
    def save_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        from ...encoder.tower import tower_of

        if any(tower and tower.ranks.size > 1 for tower in map(tower_of, model.modules())):
            raise ValueError(
                "vlm_tp_patch has split this model's vision tower, and sharded state is read in stock's layout. "
                "Save it with VLM_TP_PATCH=0; it then loads with the shim on or off."
            )
        return original(model, *args, **kwargs)

    edits.wrap(need(module, "ShardedStateLoader"), "save_model", save_model)


def check_data_mode(engine: Engine, model_class: type) -> None:
    """The option was accepted before it was known whether the tower's patch would apply."""
    patch = tower_patch(model_class.__name__)
    if patch and registry.state(patch) != APPLIED and not getattr(model_class, "supports_encoder_tp_data", False):
        engine.withdraw_data_mode()
