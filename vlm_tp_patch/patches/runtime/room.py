"""Gives a patch memory out of the KV cache's, once vLLM has found how much that is, and only if it can be spared."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...encoder.ranks.protocol import cause
from ...hooks.edits import Edits
from ...observe.log import log
from ..compat.communicator import VllmRanks
from ..compat.introspection import lookup

Claim = Callable[[int], int]  # is told the bytes that can be spared, the same on all ranks, and returns those it takes
WORKER, COUNT = "vllm.v1.worker.gpu_worker", "determine_available_memory"
CLAIMS = "_vlm_tp_claims"
MOST = 0.1  # of the KV cache, for one patch
MARGIN = 1.25  # over what the longest request needs, since vLLM rounds up blocks and groups of layers
# A worker's accounts, from which it sizes an extensible KV cache after its warm-up, and advises a fixed one.
HELD, AT_TIMES = "total_consumed", "peak_activation_memory"
WARM_UP_BYTES = 4 << 30  # allowed for the language model's graphs, which an extensible cache has not counted yet


def claim(edits: Edits, model: Any, take: Claim, account: str) -> None:
    """`take` is called after a GPU worker's profiling run, and in no other kind of process."""
    vars(model).setdefault(CLAIMS, {})[edits.owner] = take
    kind, attribute = getattr(sys.modules.get(WORKER), "Worker", None), f"{CLAIMS}_of_{edits.owner}"
    if kind is None or not hasattr(kind, COUNT) or attribute in vars(kind):
        return

    def count(original: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
        available, own = original(worker, *args, **kwargs), claims_of(worker.get_model()).get(edits.owner)
        if own is None:
            return available
        is_fixed = bool(getattr(worker.cache_config, "kv_cache_memory_bytes", None))
        spare = min(VllmRanks().exchange(spare_bytes(worker, available, is_fixed)))
        with torch.inference_mode():
            taken = own(spare)
        if hasattr(worker, account):
            setattr(worker, account, getattr(worker, account) + taken)
        if taken and not worker.rank:
            source = "free memory" if is_fixed else f"the KV cache's {available / 1e6:.0f} MB"
            log().info("%s takes %.0f MB of %s on each rank", edits.owner, taken / 1e6, source)
        return available if is_fixed else available - taken

    edits.set(kind, attribute, None)
    edits.wrap(kind, COUNT, count)


def claims_of(model: Any) -> dict[str, Claim]:
    return getattr(model, CLAIMS, {})


def spare_bytes(worker: Any, available: int, is_fixed: bool) -> int:
    if is_fixed:
        torch.cuda.empty_cache()
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return max(0, torch.cuda.mem_get_info()[0] - available - activations) // 3
    try:
        layers = lookup(worker, "get_kv_cache_layer_configs", "get_kv_cache_spec")().values()
        needed = sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers)
    except Exception as error:
        log().info("no memory is taken from the KV cache, because asking for its least size raised %s", cause(error))
        return 0
    uncounted = WARM_UP_BYTES * bool(lookup(worker, "cache_config.enable_extensible_kv_cache"))
    return max(0, int(min(MOST * available, available - uncounted - MARGIN * needed)))
