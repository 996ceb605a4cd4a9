"""Lets `--mm-encoder-tp-mode data` through for the models whose towers are split here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ...patching.patch import APPLIED, PENDING, Absent, UnsupportedTarget
from ...patching.registry import registry
from ..compat import encoder_runner
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup

OPTION, DATA_FLAG = "mm_encoder_tp_mode", "supports_multimodal_encoder_tp_data"
OWN_TOWERS = "own-towers"
ASKED = "vlm_tp_patch_data_mode"  # an attribute of vLLM's ModelConfig, in place of the option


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
        raise Absent("this vLLM has no --mm-encoder-tp-mode")
    if not has_option or not has_flag:
        raise UnsupportedTarget(f"_ModelInfo has no {DATA_FLAG}" if has_option else f"MultiModalConfig has no {OPTION}")

    def inspect_model_cls(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        with edits.fall_back_on_error():
            return (with_data_flag(found[0]), *found[1:])
        return found

    def with_data_flag(info: Any) -> Any:
        patch = tower_patch(info.architecture)
        if not patch and has_encoder_runner and info.supports_multimodal and not getattr(info, DATA_FLAG):
            patch = OWN_TOWERS
        if patch and registry.state(patch) in (PENDING, APPLIED) and registry.state("load-check") in (PENDING, APPLIED):
            info = dataclasses.replace(info, **{DATA_FLAG: True})
            if patch == OWN_TOWERS:
                with_own_towers.add(info.architecture)
        return info

    @edits.fall_back_on_error()
    def keep_for_own_towers(config: Any) -> None:
        """vLLM's layers would obey the option, so they must see it as on stock, however the model comes to be built."""
        is_set = lookup(config, f"multimodal_config.{OPTION}") == "data"
        if is_set and with_own_towers and config._model_info.architecture in with_own_towers:
            setattr(config.multimodal_config, OPTION, "weights")
            setattr(config, ASKED, True)

    with_own_towers: set[str] = set()  # the classes for which stock would have dropped the option
    has_encoder_runner = encoder_runner.is_the_only_one()
    edits.wrap(need(module, "_ModelRegistry"), "inspect_model_cls", inspect_model_cls)
    if has_encoder_runner:
        edits.after(need(import_module("vllm.config"), "ModelConfig"), "__post_init__", keep_for_own_towers)


def asks_for_own_towers(config: VllmConfigView) -> bool:
    """If the option is still set, then vLLM or another patch has a data mode for this model."""
    return not config.asks_for_data and bool(config.get(f"model_config.{ASKED}") or registry.settings.mode == "data")


def _has_field(record: Any, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(record))


def check_data_mode(config: VllmConfigView, model_class: type, is_stock: bool) -> None:
    """The option was accepted before it was known whether the tower's patch would apply."""
    patch = tower_patch(model_class.__name__)
    is_off = patch and (is_stock or registry.state(patch) != APPLIED)
    if is_off and not getattr(model_class, "supports_encoder_tp_data", False):
        config.withdraw_data_mode()
