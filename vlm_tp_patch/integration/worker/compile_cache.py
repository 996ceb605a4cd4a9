"""Keeps compiled stock and patched models apart in vLLM's cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...build_id import build_id
from ...patching.edits import Edits, need
from ...patching.modules import source_path
from ...patching.patch import Absent
from ...patching.registry import registry
from ..compat.introspection import lookup


def apply(module: ModuleType, edits: Edits) -> None:
    if source_path("vllm.compilation") is None and not hasattr(module, "VllmConfig"):
        raise Absent("this vLLM has no compile cache")

    def cache_key(original: Callable[..., Any], vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        stock = original(vllm_config, *args, **kwargs)
        with edits.fall_back_on_error():
            if lookup(vllm_config, "model_config.multimodal_config") is not None:
                return _with_our_facts(stock)
        return stock

    config_class = need(module, "VllmConfig")
    edits.wrap(config_class, need(config_class, "compile_factors", "compute_hash").__name__, cache_key)


def _with_our_facts(stock: Any) -> Any:
    ours = repr((build_id(), registry.settings.model_facts()))
    if isinstance(stock, dict):
        return {**stock, "vlm_tp_patch": ours}
    return hashlib.sha256((stock + ours).encode()).hexdigest()[: len(stock)]
