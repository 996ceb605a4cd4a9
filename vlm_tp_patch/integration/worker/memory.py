"""Gives a patch memory out of the KV cache's, once vLLM has found how much that is, and only if it can be spared.

An extensible KV cache, the default from vLLM 0.35, is sized after the warm-up. What the profiling run reports for it is
only address space, which other processes and the language model's graphs have not been taken from.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...distributed.group import PeerLost
from ...distributed.sync import run_at_startup
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ...telemetry.log import log
from ..compat.introspection import arguments, lookup
from ..compat.vllm_group import VllmGroup

WORKER, PROFILE, MEASURE = "vllm.v1.worker.gpu_worker", "determine_available_memory", "measure_kv_cache_blocks"
CLAIMS = "_vlm_tp_claims"
MOST = 0.1  # of the KV cache, for one patch
MARGIN = 1.25  # over what the longest request needs, since vLLM rounds up blocks and groups of layers
HELD, AT_TIMES = "total_consumed", "peak_activation_memory"  # a worker's accounts, from which it advises a fixed size


class Claim(NamedTuple):
    edits: Edits
    take: Callable[
        [int], int
    ]  # is told the bytes that can be spared, the same on all ranks, and returns those it takes
    account: str


def claim(edits: Edits, model: Any, take: Callable[[int], int], account: str) -> None:
    """Have `take` called when a GPU worker knows its KV cache's size. No other kind of process calls it."""
    vars(model).setdefault(CLAIMS, []).append(Claim(edits, take, account))
    home = sys.modules.get(WORKER)
    kind = getattr(home, "Worker", None)
    if kind is None or not hasattr(kind, PROFILE) or CLAIMS in vars(kind):
        return
    waiting: list[Any] = []  # the worker, between its profiling run and the measuring of its extensible cache

    def profile(original: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
        available = original(worker, *args, **kwargs)
        is_extensible = lookup(worker, "cache_config.enable_extensible_kv_cache")
        waiting[:] = [worker] if is_extensible else []
        for own in claims_of(worker.get_model()):
            with own.edits.fall_back_on_error(PeerLost):
                if is_extensible:
                    need(home, MEASURE)
                elif _is_active_on_all(own):
                    available = _take_from_profile(worker, own, available)
        return available

    def measure(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        blocks = original(*args, **kwargs)
        for own in claims_of((worker := waiting.pop()).get_model()) if waiting else ():
            with own.edits.fall_back_on_error(PeerLost):
                if _is_active_on_all(own):
                    blocks = _take_from_extensible(
                        worker, own, arguments(original, *args, **kwargs)["kv_cache"], blocks
                    )
        return blocks

    # A rank that has dropped a patch alone still has to meet its peers here.
    registry.lasting.set(kind, CLAIMS, None)
    registry.lasting.wrap(kind, PROFILE, profile)
    if hasattr(home, MEASURE):
        registry.lasting.wrap(home, MEASURE, measure)


def claims_of(model: Any) -> list[Claim]:
    return getattr(model, CLAIMS, [])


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


def _take_from_profile(worker: Any, own: Claim, available: int) -> int:
    """Return the bytes that are left for the KV cache."""
    is_fixed = bool(getattr(worker.cache_config, "kv_cache_memory_bytes", None))
    spare = _least_of_all(lambda: (_spare_beside_fixed if is_fixed else spare_bytes)(worker, available))
    taken = _take(own, spare)
    if hasattr(worker, own.account):
        setattr(worker, own.account, getattr(worker, own.account) + taken)
    _report(worker, own, taken, "free memory" if is_fixed else f"the KV cache's {available / 1e6:.0f} MB")
    return available if is_fixed else available - taken


def _take_from_extensible(worker: Any, own: Claim, cache: Any, blocks: int) -> int:
    """Return the blocks that are left. vLLM has capped torch's allocator, so the cap grows by what the patch takes."""
    available, limit = cache.physical_bytes_for(blocks), cache.torch_memory_limit
    spare, free = _least_of_all(lambda: spare_bytes(worker, blocks * cache.bytes_per_block)), _free_bytes(worker)
    taken = 0
    cache.set_torch_memory_limit(None)
    try:
        taken = _take(own, spare)
    finally:
        cache.set_torch_memory_limit(limit and limit + taken)
    cost = min(spare, max(taken, free - _free_bytes(worker)))  # the driver and the libraries keep some too
    left = cache.blocks_within(available - cost)
    _report(worker, own, available - cache.physical_bytes_for(left), f"the KV cache's {available / 1e6:.0f} MB")
    return left


def _least_of_all(spare: Callable[[], int]) -> int:
    return min(run_at_startup(VllmGroup(), spare, lambda own: own, "sizing the KV cache")[1])


def _is_active_on_all(own: Claim) -> bool:
    return bool(_least_of_all(lambda: own.edits.active))


def _take(own: Claim, spare: int) -> int:
    with torch.inference_mode():
        return run_at_startup(VllmGroup(), lambda: own.take(spare), what=f"{own.edits.owner}'s use of its memory")[0]


def _free_bytes(worker: Any) -> int:
    """On a CUDA device. On any other, only what a patch reports is counted."""
    if worker.device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _report(worker: Any, own: Claim, taken: int, source: str) -> None:
    if taken and not worker.rank:
        log().info("%s takes %.0f MB of %s on each rank", own.edits.owner, taken / 1e6, source)
