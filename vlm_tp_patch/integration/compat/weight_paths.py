"""Which of vLLM's ways of moving weights a split tower can take. A way that is not listed here gets stock's layout.

A layout is the names and shapes of one rank's tensors. Checkpoints have none: every rank is handed whole tensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .introspection import lookup

# These hand whole tensors to each parameter's weight loader.
WHOLE_TENSOR_FORMATS = (
    *("auto", "hf", "pt", "safetensors", "npcache", "dummy", "mistral"),
    *("fastsafetensors", "runai_streamer", "instanttensor"),
)
WHOLE_TENSOR_TRANSFERS = ("nccl", "ipc", "sparse_nccl", "sparse_disk", "nccl_m2n")
# These fetch the slice that a weight loader takes, and a padded shard is no slice.
SLICING_TRANSFERS = ("sharded_rdt",)


class Demand(NamedTuple):
    """The layout that the model being built must have: a mode's, or else stock's for `reason`."""

    mode: str = ""
    reason: str = ""


_demand: ContextVar[Demand | None] = ContextVar("vlm_tp_patch_layout", default=None)


@contextmanager
def demanding(demand: Demand) -> Iterator[None]:
    token = _demand.set(demand)
    try:
        yield
    finally:
        _demand.reset(token)


def is_demanded() -> bool:
    return _demand.get() is not None


def format_obstacle(load_config: Any) -> str | None:
    load_format = lookup(load_config, "load_format.value", "load_format") or "auto"
    if str(load_format).lower() in WHOLE_TENSOR_FORMATS:
        return None
    return f"load format {load_format} holds weights in stock's layout"


def obstacle(config: Any, mode: str) -> str | None:
    """Why an engine with this VllmConfig needs stock's layout, when the user asks for `mode`."""
    demand = _demand.get()
    reason = demand.reason if demand else format_obstacle(lookup(config, "load_config"))
    if reason:
        return reason
    if lookup(config, "parallel_config.enable_elastic_ep"):
        return "elastic expert parallelism copies a rank's tensors to workers that start later"
    if lookup(config, "model_share_config"):
        return "model sharing copies a rank's tensors to other engines"
    transfer = lookup(config, "weight_transfer_config.backend")
    if transfer in SLICING_TRANSFERS:
        if "weights" in (mode, required_mode(config)):
            return f"weight transfer by {transfer} can't fill padded shards; use VLM_TP_PATCH_MODE=data"
    elif transfer not in (None, *WHOLE_TENSOR_TRANSFERS):
        return f"weight transfer by {transfer} may send weights in stock's layout"
    return None


def required_mode(config: Any) -> str:
    """The only mode in which the weights can arrive, or nothing if either will do."""
    demand = _demand.get()
    if demand and demand.mode:
        return demand.mode
    return "data" if lookup(config, "weight_transfer_config.backend") in SLICING_TRANSFERS else ""
