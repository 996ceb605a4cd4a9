"""Times one rank's tower, split as stock splits it and as the shim does."""

from __future__ import annotations

import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...distributed.group import Group, TorchGroup
from ...encoder.options import GRAPHED_ITEMS, GRAPHED_TRANSFORMERS_ITEMS, Options
from ...encoder.strategies.tensor_parallel.linear import local_columns
from ...encoder.tower_plan import plan_towers
from ...integration.compat.flash_attn import packed_attention
from ...telemetry import events, records
from . import stock
from .projection import ProjectedGroup
from .subject import Load, Subject
from .variants import STOCK

SECONDS_PER_FIGURE = 0.4


def _on_local_columns(method: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    with local_columns():
        return method(*inputs)


class Rig:
    """One rank's tower, warmed up as by vLLM's profiling run. `variant` is STOCK or a mode."""

    def __init__(self, subject: Subject, group: Group, variant: str) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # as importing vLLM does
        self.subject, self.group, self.model = subject, group, subject.build()
        stock.embed_clips_by_matmul(self.model)
        start = time.perf_counter()
        if variant == STOCK:
            (stock.split_timm_tower if subject.is_timm else stock.split_transformers_tower)(self.model, group)
            self.call = partial(_on_local_columns, getattr(self.model, subject.method))
        else:
            graphed = GRAPHED_ITEMS if subject.is_timm else GRAPHED_TRANSFORMERS_ITEMS
            kernel = packed_attention if importlib.util.find_spec("vllm") else None
            options = Options("bench", variant, graphed_items=graphed, kernel=kernel)
            (self.tower,) = plan_towers({"": self.model}, group, options).apply()
            if isinstance(group, ProjectedGroup):
                group.follow(self.tower)
            self.call = getattr(self.model, subject.method)
        self.setup_seconds = time.perf_counter() - start

    def warm_up(self, load: Load) -> None:
        start = time.perf_counter()
        self.call(*self.subject.inputs(self.model, load))
        self.setup_seconds += time.perf_counter() - start

    def split_of(self, inputs: Sequence[torch.Tensor]) -> str:
        """Run one call, and return its split label."""
        published: list[records.Record] = []
        events.readers["bench"] = published.append
        self.call(*inputs)
        del events.readers["bench"]
        return next((record.split for record in published if isinstance(record, records.CallRecord)), STOCK)

    def milliseconds(self, inputs: Sequence[torch.Tensor], seconds: float = SECONDS_PER_FIGURE) -> float:
        return median_ms(lambda: self.call(*inputs), self.subject.device == "cuda", self.group.clock, seconds)

    def milliseconds_in_a_graph(self, inputs: Sequence[torch.Tensor]) -> float:
        assert isinstance(self.group, ProjectedGroup)
        graph, before = torch.cuda.CUDAGraph(), self.group.link_seconds
        with torch.cuda.graph(graph):
            self.call(*inputs)
        return (self.group.link_seconds - before) * 1000 + median_ms(graph.replay, True)


@torch.inference_mode()
def measure(subject: Subject, tp: int, variant: str, loads: Sequence[Load]) -> list[dict[str, Any]]:
    """Return the figures for each load. Without torch.distributed, the ranks are projected."""
    on_gpu, projected = subject.device == "cuda", not dist.is_initialized()
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    rig = Rig(subject, ProjectedGroup(tp) if projected else TorchGroup(), variant)
    rig.warm_up(loads[0]._replace(items=1))
    common = {"setup_s": rig.setup_seconds, "weights_mb": sum(p.nbytes for p in rig.model.parameters()) / 1e6}
    results = []
    for load in loads:
        inputs = subject.inputs(rig.model, load)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        figures = {**common, "split": rig.split_of(inputs)}
        if on_gpu:
            figures["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 1e6
        figures["ms"] = rig.milliseconds(inputs)
        if variant == STOCK and on_gpu and projected and len(inputs) == 1:  # packed towers wait for the GPU
            figures["graph_ms"] = rig.milliseconds_in_a_graph(inputs)
        results.append(figures)
    return results


@torch.no_grad()
def floors_ms(subject: Subject, loads: Sequence[Load]) -> list[float]:
    """Return the time of each load's FLOPs at the rate of a large matmul on this GPU."""
    from torch.utils.flop_counter import FlopCounterMode

    model, flops = subject.build().requires_grad_(False), {}
    for size in {load.size for load in loads}:
        with FlopCounterMode(display=False) as counter:
            getattr(model, subject.method)(*subject.inputs(model, Load(1, size)))
        flops[size] = counter.get_total_flops()
    square = torch.randn(8192, 8192, dtype=getattr(torch, subject.dtype), device="cuda")
    per_flop = median_ms(lambda: square @ square, True) / (2 * 8192**3)
    return [load.items * flops[load.size] * per_flop for load in loads]


def median_ms(
    run: Callable[[], Any],
    on_gpu: bool,
    clock: Callable[[], float] = time.perf_counter,
    seconds: float = SECONDS_PER_FIGURE,
) -> float:
    def once() -> float:
        if dist.is_initialized():
            dist.barrier()
        if on_gpu:
            torch.cuda.synchronize()
        start = clock()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        return clock() - start

    first = once()
    if dist.is_initialized():  # all ranks have to repeat equally often
        first = max(TorchGroup().all_gather_object(first))
    if first > 5:
        return first * 1000
    return statistics.median([first, *(once() for _ in range(min(24, max(2, int(seconds / first)))))]) * 1000
