"""Reserves memory for a patch out of the KV cache, once vLLM has sized that, and only if it can be spared.

An extensible KV cache, the default from vLLM 0.35, is sized after the warm-up. What the profiling run reports for it is
only address space, which other processes and the language model's graphs have not been taken from.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
MONITOR = "_maybe_activate_jit_monitor"
RESERVATIONS = "_vlm_tp_reservations"
MAX_FRACTION = 0.1  # of the KV cache, for one patch
MARGIN = 1.25  # over what the longest request needs, since vLLM rounds up blocks and groups of layers
ACCOUNT = "total_consumed"  # the worker's sum, from which it advises a fixed size for the KV cache


class Reservation(NamedTuple):
    edits: Edits
    take: Callable[[int], int]  # gets a budget in bytes, the same on all ranks, and returns what it has taken
    on_sleep: Callable[[], None] = lambda: None  # frees what vLLM's sleep mode would not
    on_shutdown: Callable[[], None] = lambda: None  # frees CUDA graphs: NCCL can't end while one holds its collectives


def reserve(model: Any, reservation: Reservation) -> None:
    """Have `reservation.take` called when a GPU worker knows its KV cache's size. No other process calls it."""
    vars(model).setdefault(RESERVATIONS, []).append(reservation)
    module = sys.modules.get(WORKER)
    worker_class = getattr(module, "Worker", None)
    if worker_class is None or not hasattr(worker_class, PROFILE) or RESERVATIONS in vars(worker_class):
        return
    waiting: list[Any] = []  # the worker, between its profiling run and the measuring of its extensible cache
    postponed: list[Callable[[], None]] = []

    def profile(original: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
        available = original(worker, *args, **kwargs)
        is_extensible = lookup(worker, "cache_config.enable_extensible_kv_cache")
        waiting[:] = [worker] if is_extensible else []
        for each in reservations_of(worker.get_model()):
            with each.edits.fall_back_on_error(PeerLost):
                if is_extensible:
                    need(module, MEASURE)
                elif _is_active_on_all(each):
                    available = _take_from_profile(worker, each, available)
        return available

    def measure(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        blocks = original(*args, **kwargs)
        for each in reservations_of((worker := waiting.pop()).get_model()) if waiting else ():
            with each.edits.fall_back_on_error(PeerLost):
                if _is_active_on_all(each):
                    cache = arguments(original, *args, **kwargs)["kv_cache"]
                    blocks = _take_from_extensible(worker, each, cache, blocks)
        while postponed:
            postponed.pop()()
        return blocks

    def monitor(original: Callable[..., None], worker: Any) -> None:
        """Start vLLM's JIT monitor after our warm-up, whose kernels it would report as compiled during inference."""
        if waiting and hasattr(module, MEASURE):
            postponed.append(partial(original, worker))
        else:
            original(worker)

    def sleep(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
        for each in reservations_of(worker.get_model()):
            each.on_sleep()
        return original(worker, *args, **kwargs)

    def shutdown(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
        for each in reservations_of(lookup(worker, "model_runner.model")):
            with suppress(Exception):  # a fault of the device may be the reason for the shutdown
                each.on_shutdown()
        return original(worker, *args, **kwargs)

    # A rank that has dropped a patch alone still has to meet its peers here.
    registry.lasting.set(worker_class, RESERVATIONS, None)
    for owner, name, wrapper in (
        (worker_class, PROFILE, profile),
        (module, MEASURE, measure),
        (worker_class, MONITOR, monitor),
        (worker_class, "sleep", sleep),
        (worker_class, "shutdown", shutdown),
    ):
        if hasattr(owner, name):
            registry.lasting.wrap(owner, name, wrapper)


def reservations_of(model: Any) -> list[Reservation]:
    return getattr(model, RESERVATIONS, [])


def spare_bytes(worker: Any, available: int) -> int:
    """Return what a KV cache of `available` bytes can give one patch."""
    layers = lookup(worker, "get_kv_cache_layer_configs", "get_kv_cache_spec")().values()
    needed = sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers)
    return max(0, int(min(MAX_FRACTION * available, available - MARGIN * needed)))


def _spare_beside_fixed(worker: Any, cache_bytes: int) -> int:
    """Return the budget under --kv-cache-memory-bytes: a third of what the cache and the activations leave free."""
    if worker.device.type != "cuda":
        return 0
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return max(0, _free_bytes(worker) - cache_bytes - activations) // 3


def _take_from_profile(worker: Any, reservation: Reservation, available: int) -> int:
    """Return the bytes that are left for the KV cache."""
    is_fixed = bool(getattr(worker.cache_config, "kv_cache_memory_bytes", None))
    spare = _min_over_ranks(lambda: (_spare_beside_fixed if is_fixed else spare_bytes)(worker, available))
    taken = _take(reservation, spare)
    if hasattr(worker, ACCOUNT):
        setattr(worker, ACCOUNT, getattr(worker, ACCOUNT) + taken)
    _report(worker, reservation, taken, "free memory" if is_fixed else f"the KV cache's {available / 1e6:.0f} MB")
    return available if is_fixed else available - taken


def _take_from_extensible(worker: Any, reservation: Reservation, cache: Any, blocks: int) -> int:
    """Return the blocks that are left. vLLM has capped torch's allocator, so the cap grows by what the patch takes."""
    available, limit = cache.physical_bytes_for(blocks), cache.torch_memory_limit
    spare, free = _min_over_ranks(lambda: spare_bytes(worker, blocks * cache.bytes_per_block)), _free_bytes(worker)
    taken = 0
    cache.set_torch_memory_limit(None)
    try:
        taken = _take(reservation, spare)
    finally:
        cache.set_torch_memory_limit(limit and limit + taken)
    cost = min(spare, max(taken, free - _free_bytes(worker)))  # the driver and the libraries keep some too
    left = cache.blocks_within(available - cost)
    _report(worker, reservation, available - cache.physical_bytes_for(left), f"the KV cache's {available / 1e6:.0f} MB")
    return left


def _min_over_ranks(local: Callable[[], int]) -> int:
    return min(run_at_startup(VllmGroup(), local, lambda value: value, "sizing the KV cache")[1])


def _is_active_on_all(reservation: Reservation) -> bool:
    return bool(_min_over_ranks(lambda: reservation.edits.active))


def _take(reservation: Reservation, spare: int) -> int:
    what = f"{reservation.edits.owner}'s use of its memory"
    with torch.inference_mode():
        return run_at_startup(VllmGroup(), lambda: reservation.take(spare), what=what)[0]


def _free_bytes(worker: Any) -> int:
    """Return a CUDA device's free memory. On any other, only what a patch reports is counted."""
    if worker.device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _report(worker: Any, reservation: Reservation, taken: int, source: str) -> None:
    if taken and not worker.rank:
        log().info("%s takes %.0f MB of %s on each rank", reservation.edits.owner, taken / 1e6, source)
