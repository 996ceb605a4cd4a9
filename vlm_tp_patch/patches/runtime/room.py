"""Gives a patch memory out of the KV cache's, once vLLM has found how much that is, and only if it can be spared.

An extensible KV cache, the default from vLLM 0.35, is sized after the warm-up. What the profiling run reports for it is
only address space, which other processes and the language model's graphs have not been taken from.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...encoder.ranks.group import PeerLost
from ...encoder.ranks.protocol import at_start_up
from ...hooks.edits import Edits, need
from ...observe.log import log
from ..compat.communicator import VllmRanks
from ..compat.introspection import arguments, lookup

Claim = Callable[[int], int]  # is told the bytes that can be spared, the same on all ranks, and returns those it takes
WORKER, PROFILE, MEASURE = "vllm.v1.worker.gpu_worker", "determine_available_memory", "measure_kv_cache_blocks"
CLAIMS = "_vlm_tp_claims"
MOST = 0.1  # of the KV cache, for one patch
MARGIN = 1.25  # over what the longest request needs, since vLLM rounds up blocks and groups of layers
HELD, AT_TIMES = "total_consumed", "peak_activation_memory"  # a worker's accounts, from which it advises a fixed size


def claim(edits: Edits, model: Any, take: Claim, account: str) -> None:
    """Have `take` called when a GPU worker knows its KV cache's size. No other kind of process calls it."""
    vars(model).setdefault(CLAIMS, {})[edits.owner] = take
    home = sys.modules.get(WORKER)
    kind, attribute = getattr(home, "Worker", None), f"{CLAIMS}_of_{edits.owner}"
    if kind is None or not hasattr(kind, PROFILE) or attribute in vars(kind):
        return
    waiting: list[Any] = []  # the worker, between its profiling run and the measuring of its extensible cache

    def profile(original: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
        available = original(worker, *args, **kwargs)
        with edits.or_stock(PeerLost):
            if edits.owner not in claims_of(worker.get_model()):
                return available
            if lookup(worker, "cache_config.enable_extensible_kv_cache"):
                need(home, MEASURE)
                waiting.append(worker)
            else:
                return _take_from_profile(worker, edits.owner, account, available)
        return available

    def measure(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        blocks = original(*args, **kwargs)
        with edits.or_stock(PeerLost):
            if waiting:
                cache = arguments(original, *args, **kwargs)["kv_cache"]
                return _take_from_extensible(waiting.pop(), edits.owner, cache, blocks)
        return blocks

    edits.set(kind, attribute, None)
    edits.wrap(kind, PROFILE, profile)
    if hasattr(home, MEASURE):
        edits.wrap(home, MEASURE, measure)


def claims_of(model: Any) -> dict[str, Claim]:
    return getattr(model, CLAIMS, {})


def spare_bytes(worker: Any, available: int) -> int:
    """Return what a KV cache of `available` bytes can give one patch."""
    layers = lookup(worker, "get_kv_cache_layer_configs", "get_kv_cache_spec")().values()
    needed = sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers)
    return max(0, int(min(MOST * available, available - MARGIN * needed)))


def _spare_beside_fixed(worker: Any, cache_bytes: int) -> int:
    """With --kv-cache-memory-bytes: a third of what the cache and the activations leave free."""
    if worker.device.type != "cuda":
        return 0
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return max(0, _free_bytes(worker) - cache_bytes - activations) // 3


def _take_from_profile(worker: Any, patch: str, account: str, available: int) -> int:
    """Return the bytes that are left for the KV cache."""
    is_fixed = bool(getattr(worker.cache_config, "kv_cache_memory_bytes", None))
    spare = _least_of_all(lambda: (_spare_beside_fixed if is_fixed else spare_bytes)(worker, available))
    taken = _take(worker, patch, spare)
    if hasattr(worker, account):
        setattr(worker, account, getattr(worker, account) + taken)
    _report(worker, patch, taken, "free memory" if is_fixed else f"the KV cache's {available / 1e6:.0f} MB")
    return available if is_fixed else available - taken


def _take_from_extensible(worker: Any, patch: str, cache: Any, blocks: int) -> int:
    """Return the blocks that are left. vLLM has capped torch's allocator, so the cap grows by what the patch takes."""
    available, limit = cache.physical_bytes_for(blocks), cache.torch_memory_limit
    spare, free = _least_of_all(lambda: spare_bytes(worker, blocks * cache.bytes_per_block)), _free_bytes(worker)
    taken = 0
    cache.set_torch_memory_limit(None)
    try:
        taken = _take(worker, patch, spare)
    finally:
        cache.set_torch_memory_limit(limit and limit + taken)
    cost = min(spare, max(taken, free - _free_bytes(worker)))  # the driver and the libraries keep some too
    left = cache.blocks_within(available - cost)
    _report(worker, patch, available - cache.physical_bytes_for(left), f"the KV cache's {available / 1e6:.0f} MB")
    return left


def _least_of_all(spare: Callable[[], int]) -> int:
    return min(at_start_up(VllmRanks(), spare, lambda own: own, "sizing the KV cache")[1])


def _take(worker: Any, patch: str, spare: int) -> int:
    take = claims_of(worker.get_model())[patch]
    with torch.inference_mode():
        return at_start_up(VllmRanks(), lambda: take(spare), what=f"{patch}'s use of its memory")[0]


def _free_bytes(worker: Any) -> int:
    """On a CUDA device. On any other, only what a patch reports is counted."""
    if worker.device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _report(worker: Any, patch: str, taken: int, source: str) -> None:
    if taken and not worker.rank:
        log().info("%s takes %.0f MB of %s on each rank", patch, taken / 1e6, source)
