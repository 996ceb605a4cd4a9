"""Reads the options of a VllmConfig that matter to a tower."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from ...context import scoped
from ...patching.registry import registry
from . import weight_paths
from .introspection import lookup

_loading: ContextVar[Any] = ContextVar("the config of the model being built", default=None)


class VllmConfigView:
    """A view of a VllmConfig, or of an object with the same attributes. By default, of the model being built."""

    def __init__(self, vllm_config: Any = None) -> None:
        self.vllm_config = vllm_config or _loading.get()
        self.multimodal = lookup(self.vllm_config, "model_config.multimodal_config")

    def loading(self) -> AbstractContextManager[None]:
        """Make this the default config inside the block: old releases pass none to their models' constructors."""
        return scoped(_loading, self.vllm_config)

    def get(self, *paths: str) -> Any:
        """Return the value at the first dotted path that has one, or None."""
        return lookup(self.vllm_config, *paths)

    def has_state(self, module: Any) -> bool:
        """Return whether a layer of `module` has a KV cache or experts: those register themselves in the config."""
        entered = self.get("compilation_config.static_forward_context") or {}
        return not set(map(id, entered.values())).isdisjoint(map(id, module.modules()))

    @property
    def asks_for_data(self) -> bool:
        return bool(lookup(self.multimodal, "mm_encoder_tp_mode") == "data")

    @property
    def asked_mode(self) -> str:
        return "data" if self.asks_for_data else registry.settings.mode

    @property
    def mode(self) -> str:
        """The mode that was asked for, unless the weights can only arrive in one."""
        return weight_paths.required_mode(self.vllm_config) or self.asked_mode

    def withdraw_data_mode(self) -> None:
        """Turn off vLLM's data mode for a tower that stays stock: its sharded layers can't run data-parallel."""
        if self.asks_for_data:
            self.multimodal.mm_encoder_tp_mode = "weights"

    @property
    def allows_graphs(self) -> bool:
        """Whether CUDA graphs are allowed. They need the profiling run, in which their memory is counted."""
        eager = self.get("model_config.enforce_eager") or lookup(self.multimodal, "skip_mm_profiling")
        mode = self.get("compilation_config.cudagraph_mode")
        is_on_a_gpu = self.vllm_config is not None and self.get("device_config.device.type") in (None, "cuda")
        return is_on_a_gpu and not eager and getattr(mode, "name", "") != "NONE"

    @property
    def owns_its_workers(self) -> bool:
        """Whether a worker may be ended: not if it is the user's process, or one that vLLM would recover."""
        launched = self.get("parallel_config.distributed_executor_backend") == "external_launcher"
        return not (launched or self.get("parallel_config.enable_fault_tolerance"))

    @property
    def obstacle(self) -> str | None:
        """The reason that towers must keep stock's layout, if any. Ranks may differ in it, so they have to agree."""
        return weight_paths.obstacle(self.vllm_config, self.asked_mode) or self.kernel_obstacle

    @property
    def kernel_obstacle(self) -> str | None:
        """The reason that towers must also keep stock's kernels, if any."""
        if self.get("compilation_config.cudagraph_mm_encoder"):
            return "vLLM captures the encoder in its own CUDA graphs (cudagraph_mm_encoder)"
        if self.get("compilation_config.compile_mm_encoder"):
            return "vLLM compiles the encoder (compile_mm_encoder)"
        if os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0"):
            return "VLLM_BATCH_INVARIANT needs vLLM's own kernels"
        if self.get("lora_config.enable_tower_connector_lora"):
            return "LoRA adapters may change the tower"
        if lookup(self.multimodal, "mm_encoder_attn_dtype"):
            return "FP8 attention takes its scales from every call, and validation would spoil them"
        if self.get("offload_config.uva.cpu_offload_gb") or self.get("offload_config.prefetch.offload_group_size"):
            return "weights are offloaded to the CPU"
        return None
