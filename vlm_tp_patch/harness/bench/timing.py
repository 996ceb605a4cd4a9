"""Times one rank's tower, split as stock splits it and as the shim does."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...encoder import changes
from ...encoder.ranks.group import Ranks, TorchRanks
from ...encoder.splits import weights
from ...encoder.splits.linear import ColumnLinear, RowLinear, narrow
from ...encoder.tower import GRAPHED_ITEMS, GRAPHED_TRANSFORMERS_ITEMS, Options, plan_towers
from ...observe.journal import TowerJournal
from .projection import ProjectedRanks

SECONDS_PER_FIGURE = 0.4


@dataclass
class Subject:
    name: str  # a timm model, or a Hugging Face model with a vision tower
    dtype: str
    device: str

    def build(self) -> tuple[Any, str, int]:
        """The tower with random weights, the method that vLLM calls, and the side of a tile."""
        import timm

        with torch.device(self.device):
            if timm.is_model(self.name):
                dynamic = {"dynamic_img_size": True, "dynamic_img_pad": True} if self.name.startswith("vit_") else {}
                model = timm.create_model(self.name, num_classes=0, **dynamic)
                method, side = "forward_features", model.pretrained_cfg["input_size"][-1]
            else:
                from transformers import AutoConfig, AutoModel

                config = AutoConfig.from_pretrained(self.name)
                config = getattr(config, "vision_config", config)
                model, method, side = AutoModel.from_config(config), "forward", config.image_size
        return model.to(getattr(torch, self.dtype)).eval(), method, side

    def pixels(self, tiles: int, side: int) -> torch.Tensor:
        return torch.randn(tiles, 3, side, side, dtype=getattr(torch, self.dtype), device=self.device)


def split_as_stock(model: nn.Module, method: str, ranks: Ranks) -> None:
    """The newest vLLM shards a timm tower's MLPs, unaligned, and a Transformers tower's attention."""
    if ranks.size > 1 and method == "forward":
        found = weights.plan(model, ranks.size)
        attention = found._replace(split={path: recipe for path, recipe in found.split.items() if recipe.head_dim})
        changes.make(attention.changes(model, "", ranks, TowerJournal("bench", "stock")))
    elif ranks.size > 1:
        mlps: list[Any] = [m for m in model.modules() if type(m).__name__ == "Mlp"]
        for mlp in mlps:
            count = -(-mlp.fc1.out_features // ranks.size)
            mlp.fc1, mlp.fc2 = ColumnLinear(mlp.fc1, "", ranks, count, 1), RowLinear(mlp.fc2, "", ranks, count)


@torch.inference_mode()
def measure(subject: Subject, tp: int, variant: str, tiles: list[int]) -> list[dict[str, float]]:
    """For each tile count. `variant` is "stock" or a mode. Without torch.distributed, the ranks are projected."""
    on_gpu = subject.device == "cuda"
    ranks = TorchRanks() if dist.is_initialized() else ProjectedRanks(tp)
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    model, method, side = subject.build()
    start, mode = time.perf_counter(), variant
    if variant == "stock":
        split_as_stock(model, method, ranks)
    else:
        graphed = GRAPHED_TRANSFORMERS_ITEMS if method == "forward" else GRAPHED_ITEMS
        (tower,) = plan_towers({"": model}, ranks, Options("bench", variant, graphed_items=graphed)).apply()
        mode = tower.plan.mode
    call = narrow()(getattr(model, method)) if variant == "stock" else getattr(model, method)
    if on_gpu:
        call(subject.pixels(1, side))
    common = {"setup_s": time.perf_counter() - start, "weights_mb": sum(p.nbytes for p in model.parameters()) / 1e6}

    results = []
    for count in tiles:
        if isinstance(ranks, ProjectedRanks) and mode == "data" and count > 1:
            count = -(-count // tp) * tp  # every rank as busy as the busiest
        x, figures = subject.pixels(count, side), dict(common)
        link = 0.0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            link = -getattr(ranks, "milliseconds", 0.0)
            call(x)
            link += getattr(ranks, "milliseconds", 0.0)
            figures["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 1e6
        figures["ms"] = link + _median_ms(lambda: call(x), on_gpu)  # noqa: B023
        if variant == "stock" and on_gpu and isinstance(ranks, ProjectedRanks):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                call(x)
            figures["graph_ms"] = link + _median_ms(graph.replay, on_gpu)
            del graph
        results.append(figures)
    return results


@torch.no_grad()
def floor_ms_per_tile(subject: Subject) -> float:
    """A tile's arithmetic, at the rate of a large matrix product on this GPU."""
    from torch.utils.flop_counter import FlopCounterMode

    model, method, side = subject.build()
    with FlopCounterMode(display=False) as counter:
        getattr(model.requires_grad_(False), method)(subject.pixels(1, side))
    square = torch.randn(8192, 8192, dtype=getattr(torch, subject.dtype), device="cuda")
    return counter.get_total_flops() / (2 * 8192**3) * _median_ms(lambda: square @ square, True)


def _median_ms(run: Callable[[], Any], on_gpu: bool) -> float:
    def once() -> float:
        if dist.is_initialized():
            dist.barrier()
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = once()
    first = max(TorchRanks().exchange(first)) if dist.is_initialized() else first  # all ranks repeat equally often
    if first > 5:
        return first * 1000
    return statistics.median(once() for _ in range(min(25, max(3, int(SECONDS_PER_FIGURE / first))))) * 1000
