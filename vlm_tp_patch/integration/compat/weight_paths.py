"""Which of vLLM's ways of moving weights a split tower can take. A way that is not listed here gets stock's layout.

A layout is the names and shapes of one rank's tensors. Checkpoints have none: every rank is handed full tensors.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...context import scoped
from .introspection import lookup

# These hand full tensors to each parameter's weight loader.
FULL_TENSOR_FORMATS = (
    *("auto", "hf", "pt", "safetensors", "npcache", "dummy", "mistral"),
    *("fastsafetensors", "runai_streamer", "instanttensor"),
)
FULL_TENSOR_TRANSFERS = ("nccl", "ipc", "sparse_nccl", "sparse_disk", "nccl_m2n")
# These fetch the slice that a weight loader takes, and a padded shard is no slice.
SLICING_TRANSFERS = ("sharded_rdt",)


class RequiredLayout(NamedTuple):
    """The layout that the model being built must have: a mode's, or else stock's for `reason`."""

    mode: str = ""
    reason: str = ""


_required: ContextVar[RequiredLayout | None] = ContextVar("vlm_tp_patch_layout", default=None)


def requiring_layout(required: RequiredLayout) -> AbstractContextManager[None]:
    return scoped(_required, required)


def is_layout_required() -> bool:
    return _required.get() is not None


def format_obstacle(load_config: Any) -> str | None:
    """Return why this load format needs stock's layout, if it does."""
    load_format = lookup(load_config, "load_format.value", "load_format") or "auto"
    if str(load_format).lower() in FULL_TENSOR_FORMATS:
        return None
    return f"load format {load_format} holds weights in stock's layout"


def obstacle(vllm_config: Any, mode: str) -> str | None:
    """Return why an engine with this VllmConfig needs stock's layout when the user asks for `mode`, if it does."""
    required = _required.get()
    reason = required.reason if required else format_obstacle(lookup(vllm_config, "load_config"))
    if reason:
        return reason
    if lookup(vllm_config, "parallel_config.enable_elastic_ep"):
        return "elastic expert parallelism copies a rank's tensors to workers that start later"
    if lookup(vllm_config, "model_share_config"):
        return "model sharing copies a rank's tensors to other engines"
    transfer = lookup(vllm_config, "weight_transfer_config.backend")
    if transfer in SLICING_TRANSFERS:
        if "weights" in (mode, required_mode(vllm_config)):
            return f"weight transfer by {transfer} can't fill padded shards; use VLM_TP_PATCH_MODE=data"
    elif transfer not in (None, *FULL_TENSOR_TRANSFERS):
        return f"weight transfer by {transfer} may send weights in stock's layout"
    return None


def required_mode(vllm_config: Any) -> str:
    """Return the only mode in which the weights can arrive, or "" if either will do."""
    required = _required.get()
    if required and required.mode:
        return required.mode
    return "data" if lookup(vllm_config, "weight_transfer_config.backend") in SLICING_TRANSFERS else ""
