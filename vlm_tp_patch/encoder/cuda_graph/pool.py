"""Makes a graph pool that is captured inside vLLM's profiling run small, and visible to that run's count of memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .graph import Graph, on_side_stream

SMALL_BLOCK = 2**20  # PyTorch serves requests up to this size from other segments


def hold_free_blocks(pool: Any, stream: torch.cuda.Stream, device: torch.device) -> tuple[Graph, list[torch.Tensor]]:
    """Allocate the pool's free blocks, or a vLLM that sizes its KV cache by allocated memory would give them away.

    One that goes by free memory, as 0.35 does, counts them once either way.
    """
    segments = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == tuple(pool)]
    blocks = [block for segment in segments if segment["segment_type"] == "large" for block in segment["blocks"]]
    free = [block["size"] for block in blocks if block["state"] == "inactive" and block["size"] > SMALL_BLOCK]
    held: list[torch.Tensor] = []

    def allocate() -> None:
        held.extend(torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(free, reverse=True))
        torch.zeros(1, device=device)  # a graph may not be empty

    with on_side_stream(stream):  # the one that the blocks were freed on
        return Graph(allocate, pool), held


@contextmanager
def blocks_may_be_split() -> Iterator[None]:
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
