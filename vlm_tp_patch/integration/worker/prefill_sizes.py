"""Decides whether `prefill-graphs` may add capture sizes. The patch `prefill-sizes` notes if the user set none."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ...patching.patch import Absent
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup

PATCH, PREFILL_SIZES = "prefill-graphs", "prefill_cudagraph_capture_token_sizes"
OPTIONS = PREFILL_SIZES, "max_prefill_cudagraph_capture_tokens", "cudagraph_capture_sizes", "max_cudagraph_capture_size"
ARE_DEFAULTS = "vlm_tp_patch_default_sizes"  # an attribute of vLLM's CompilationConfig, which travels to the workers


def apply(module: ModuleType, edits: Edits) -> None:
    """Look before vLLM fills in its defaults, after which they can't be told from a user's."""
    config_class: Any = getattr(module, "CompilationConfig", None)  # a pydantic model in 0.8
    fields = dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ()
    if PREFILL_SIZES not in {field.name for field in fields}:
        raise Absent("this vLLM has one list of capture sizes for prefill and decode")

    def set_sizes(original: Callable[..., None], config: Any) -> None:
        with edits.fall_back_on_error():
            _mark_defaults(config)
        original(config)

    edits.wrap(need(module, "VllmConfig"), "_set_cudagraph_sizes", set_sizes)


def _mark_defaults(config: Any) -> None:
    compilation = config.compilation_config
    if lookup(config, "model_config.multimodal_config") and all(getattr(compilation, name) is None for name in OPTIONS):
        vars(compilation)[ARE_DEFAULTS] = True


def obstacle(config: VllmConfigView) -> str | None:
    """Return why a multimodal model that has CUDA graphs keeps stock's sizes, if it does."""
    if not config.get(f"compilation_config.{ARE_DEFAULTS}"):
        return "you or the model have chosen them"
    if config.get("compilation_config.cudagraph_mode").mixed_mode().name != "PIECEWISE":
        return "a prefill has no piecewise graphs in this cudagraph_mode"
    if config.get("compilation_config.use_breakable_cudagraph"):
        return "the model is not compiled, and its layers may size buffers by the largest capture size"
    if config.get("model_config.is_hybrid") or config.get("model_config.has_inner_state"):
        return "a dummy run has no state for its recurrent layers, so it can't validate a replay"
    if config.get("lora_config") or config.get("speculative_config"):
        return "LoRA and speculative decoding have graphs of their own for each size"
    kinds = "pipeline", "data", "prefill_context", "decode_context"
    may_grow = config.get("parallel_config.enable_elastic_ep")
    if may_grow or any((config.get(f"parallel_config.{kind}_parallel_size") or 1) > 1 for kind in kinds):
        return "ranks outside the TP group would have to pad alike"
    if config.get("parallel_config.use_ubatching") or config.get("compilation_config.pass_config.enable_sp"):
        return "microbatches and sequence parallelism have rules of their own for the sizes"
    if config.get("offload_config.uva.cpu_offload_gb") or config.get("offload_config.prefetch.offload_group_size"):
        return "weights are offloaded to the CPU"
    if config.get("model_config.sleep_mode_offload_cudagraph"):
        return "sleep mode keeps all graphs in one pool, from which ours could not be freed"
    return None
