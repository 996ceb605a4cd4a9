"""Captures a tower's call in CUDA graphs, one set for each small number of items, all in one memory pool."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...distributed.graph_break import Step, on_graph_break
from ...distributed.sync import Unsupported
from .. import pytree
from ..call import Call
from ..validate import randomness
from ..validate.dataflow import Reads
from ..validate.guard import ModuleGuard
from .cudnn import CudnnAttention

SMALL_BLOCK = 2**20  # PyTorch serves requests up to this size from other segments


class Replay(NamedTuple):
    steps: list[Callable[[], Any]]  # graphs, with the collectives between them
    output: pytree.Flattened  # its tensors lie in the pool, where the next replay overwrites them


@dataclass(frozen=True)
class Captured:
    pixels: torch.Tensor  # the static input; a call with n items uses the first n rows
    replays: dict[int, Replay]  # by the number of items
    pool: Any
    reads: list[torch.Tensor]  # kept alive here, since a cache may evict them
    addresses: list[int]  # where they were
    ballast: Any

    def reads_have_moved(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self.reads)) != self.addresses


def capture(call: Call, most: int, watch: ModuleGuard) -> Captured:
    """For 1 to `most` items shaped like those of `call`."""
    example, counts = call.pixels, range(most, 0, -1)  # the smaller ones fit in the largest's memory
    with torch.inference_mode(False), torch.no_grad(), _blocks_may_be_split(), CudnnAttention():
        pixels = torch.zeros((most, *example.shape[1:]), dtype=example.dtype, device=example.device)
        calls = {count: call.with_pixels(pixels[:count]) for count in counts}
        reads = _rehearse(list(calls.values()), pixels, watch)
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # new to cuBLAS, whose workspace for it then lands in our pool
            replays = {count: _record(own.run, pool) for count, own in calls.items()}
            ballast = _claim_idle_blocks(pool, pixels)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return Captured(pixels, replays, pool, reads, list(map(torch.Tensor.data_ptr, reads)), ballast)


def _rehearse(calls: list[Call], pixels: torch.Tensor, watch: ModuleGuard) -> list[torch.Tensor]:
    """Run eagerly, to load kernels and fill caches, and refuse what a replay would not repeat. Returns what is read."""
    with on_graph_break(lambda *_: None), randomness.left_as_found(pixels.device):
        random, version = randomness.EveryRandomState(pixels.device), pixels._version
        for call in calls:
            call.run()
        if random.has_moved():
            raise Unsupported("it draws random numbers")
        if pixels._version != version:
            raise Unsupported("it changes its input in place")
        watch.note()
        with no_waiting(), Reads() as reads:
            for call in calls:
                call.run()
        if watch.has_changed():
            raise Unsupported("each call changes its attributes")
    model = watch.model  # a kernel may read a weight without a call that torch sees
    return list({id(x): x for x in (*reads.alive.values(), *model.parameters(), *model.buffers())}.values())


def _record(run: Callable[[], Any], pool: Any) -> Replay:
    steps: list[Callable[[], Any]] = []
    graphs: list[torch.cuda.CUDAGraph] = []

    def begin() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(pool, capture_error_mode="thread_local")
        steps.append(graphs[-1].replay)

    def gap(step: Step, *tensors: torch.Tensor) -> None:
        graphs[-1].capture_end()
        steps.append(partial(step, *map(_alias, tensors)))
        begin()

    begin()
    try:
        with on_graph_break(gap):
            outline, tensors, classes = pytree.flatten(run())
            tensors = [x.contiguous() for x in tensors]
    finally:
        graphs[-1].capture_end()
    if not all(x.is_cuda and type(x) is torch.Tensor for x in tensors):
        raise Unsupported("its output holds more than plain CUDA tensors")
    return Replay(steps, pytree.Flattened(outline, list(map(_alias, tensors)), classes))


def _claim_idle_blocks(pool: Any, pixels: torch.Tensor) -> Any:
    """Hold them as tensors. A vLLM that sizes its KV cache by what is allocated would give them away; one that goes
    by free memory, as 0.35 does, counts them once either way."""
    idle: list[int] = []
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) == tuple(pool) and segment["segment_type"] == "large":
            idle += [b["size"] for b in segment["blocks"] if b["state"] == "inactive" and b["size"] > SMALL_BLOCK]
    held: list[torch.Tensor] = []

    def claim() -> None:
        held.extend(pixels.new_empty(size, dtype=torch.uint8) for size in sorted(idle, reverse=True))
        pixels.zero_()  # a graph may not be empty

    return _record(claim, pool), held


def _alias(x: torch.Tensor) -> torch.Tensor:
    """The memory of contiguous `x` without owning it, so that the pool can use it again."""
    interface = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return raw.view(x.dtype).view(x.shape)


@contextmanager
def _blocks_may_be_split() -> Iterator[None]:
    """vLLM 0.35 sets `max_split_size_mb` while it profiles. Under it, no graph could reuse a larger one's blocks."""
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


@contextmanager
def no_waiting() -> Iterator[None]:
    """Raise if the tower reads a value back from the GPU, which a graph would freeze."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
