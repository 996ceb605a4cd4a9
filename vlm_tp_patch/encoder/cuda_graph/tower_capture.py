"""Captures a tower's call in CUDA graphs, one set for each small number of items, all in one memory pool."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ...distributed.graph_break import Collective, on_graph_break
from ...distributed.sync import Unsupported
from .. import pytree
from ..call import Call
from ..validate import randomness
from ..validate.dataflow import Reads
from ..validate.guard import ModuleGuard
from .common import AddressGuard, no_waiting, weak_alias
from .cudnn import CudnnAttention

SMALL_BLOCK = 2**20  # PyTorch serves requests up to this size from other segments


class TowerReplay(NamedTuple):
    steps: list[Callable[[], Any]]  # graphs, with the collectives between them
    output: pytree.Flattened  # its tensors lie in the pool, where the next replay overwrites them


@dataclass(frozen=True)
class CapturedTower:
    pixels: torch.Tensor  # the static input; a call with n items uses the first n rows
    replays: dict[int, TowerReplay]  # by the number of items
    pool: Any
    reads: AddressGuard
    ballast: tuple[TowerReplay, list[torch.Tensor]]  # holds the pool's free blocks


def capture(call: Call, max_items: int, guard: ModuleGuard) -> CapturedTower:
    """Capture `call` for 1 to `max_items` items of its shape."""
    example, counts = call.pixels, range(max_items, 0, -1)  # the smaller ones fit in the largest's memory
    with torch.inference_mode(False), torch.no_grad(), _blocks_may_be_split(), CudnnAttention():
        pixels = torch.zeros((max_items, *example.shape[1:]), dtype=example.dtype, device=example.device)
        calls = {count: call.with_pixels(pixels[:count]) for count in counts}
        reads = _warm_up(list(calls.values()), pixels, guard)
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # new to cuBLAS, whose workspace for it then lands in our pool
            replays = {count: _record(sized.run, pool) for count, sized in calls.items()}
            ballast = _reserve_free_blocks(pool, pixels)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return CapturedTower(pixels, replays, pool, AddressGuard(reads), ballast)


def _warm_up(calls: list[Call], pixels: torch.Tensor, guard: ModuleGuard) -> list[torch.Tensor]:
    """Run eagerly, to load kernels and fill caches, and refuse what a replay would not repeat. Return what is read."""
    with on_graph_break(lambda *_: None), randomness.left_as_found(pixels.device):
        random, version = randomness.EveryRandomState(pixels.device), pixels._version
        for call in calls:
            call.run()
        if random.has_moved():
            raise Unsupported("it draws random numbers")
        if pixels._version != version:
            raise Unsupported("it changes its input in place")
        guard.snapshot()
        with no_waiting(), Reads() as reads:
            for call in calls:
                call.run()
        if guard.has_changed():
            raise Unsupported("each call changes its attributes")
    model = guard.model  # a kernel may read a weight without a call that torch sees
    return list({id(x): x for x in (*reads.alive.values(), *model.parameters(), *model.buffers())}.values())


def _record(run: Callable[[], Any], pool: Any) -> TowerReplay:
    steps: list[Callable[[], Any]] = []
    graphs: list[torch.cuda.CUDAGraph] = []

    def begin() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(pool, capture_error_mode="thread_local")
        steps.append(graphs[-1].replay)

    def record_break(collective: Collective, *tensors: torch.Tensor) -> None:
        graphs[-1].capture_end()
        steps.append(partial(collective, *map(weak_alias, tensors)))
        begin()

    begin()
    try:
        with on_graph_break(record_break):
            outline, tensors, classes = pytree.flatten(run())
            tensors = [x.contiguous() for x in tensors]
    finally:
        graphs[-1].capture_end()
    if not all(x.is_cuda and type(x) is torch.Tensor for x in tensors):
        raise Unsupported("its output holds more than plain CUDA tensors")
    return TowerReplay(steps, pytree.Flattened(outline, list(map(weak_alias, tensors)), classes))


def _reserve_free_blocks(pool: Any, pixels: torch.Tensor) -> tuple[TowerReplay, list[torch.Tensor]]:
    """Allocate the pool's free blocks, or a vLLM that sizes its KV cache by allocated memory would give them away.

    One that goes by free memory, as 0.35 does, counts them once either way.
    """
    free: list[int] = []
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) == tuple(pool) and segment["segment_type"] == "large":
            free += [b["size"] for b in segment["blocks"] if b["state"] == "inactive" and b["size"] > SMALL_BLOCK]
    held: list[torch.Tensor] = []

    def reserve() -> None:
        held.extend(pixels.new_empty(size, dtype=torch.uint8) for size in sorted(free, reverse=True))
        pixels.zero_()  # a graph may not be empty

    return _record(reserve, pool), held


@contextmanager
def _blocks_may_be_split() -> Iterator[None]:
    """Lift `max_split_size_mb` (vLLM 0.35 sets it to profile), or no graph could reuse a larger one's blocks."""
    if torch.cuda.get_allocator_backend() != "native" or torch.cuda.memory_stats().get("max_split_size", -1) < 0:
        yield
        return
    before = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
    configure(",".join(part for part in before.split(",") if "max_split_size_mb" not in part))
    try:
        yield
    finally:
        configure(before)
