"""Times the encoder of a native model, built by vLLM with its default compilation settings."""

from __future__ import annotations

import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...encoder.overrides import Override, overridden
from ...integration.compat import sample
from ...integration.compat.encoder_runner import Item
from ...integration.encoders import data_flag
from ...integration.encoders.native.encoder import native_encoder_of
from ...integration.encoders.native.full_build import SPLIT_BY_ANOTHER_PATCH
from ...integration.worker import memory
from ...patching.edits import Edits
from ...patching.registry import registry
from ...telemetry import events, records
from .. import images, model_level, runners
from . import stock_graphs, variants
from .first_rank import pretend_peers
from .projection import SpinningGroup
from .subject import PACKED_SIZE, Load
from .timing import median_ms
from .variants import BUILDS, DATA, PATCHED, STOCK, Cell, Figures


def has_native_tower(engine_args: Mapping[str, Any]) -> bool:
    """Return whether vLLM has a class for this model's tower, and can batch items as this module does."""
    from vllm.engine.arg_utils import EngineArgs

    runners.engine_defaults()
    config = EngineArgs(**engine_args).create_model_config()
    if not (sample.is_possible() and config.is_multimodal_model):
        return False
    name = config._model_info.architecture
    return not (data_flag.tower_patch(name) or name in SPLIT_BY_ANOTHER_PATCH or name.startswith("MiniCPM"))


def projected(engine_args: Mapping[str, Any], loads: Sequence[Load], cells: list[Cell], journal: Path) -> None:
    """Time the first rank of each cell's TP size, in this process alone."""
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    measure(engine_args, loads, cells, journal)


def measure(engine_args: Mapping[str, Any], loads: Sequence[Load], cells: list[Cell], journal: Path) -> None:
    """Time `cells` on torch.distributed's ranks, and note their figures. A rank that is alone pretends its peers."""
    config = runners.engine_config({**engine_args, "load_format": "dummy"}, as_server=True)
    config.model_config.multimodal_config.mm_encoder_only = True  # as an option, it would change the compilation
    config.parallel_config.tensor_parallel_size = dist.get_world_size()
    with model_level.current(config):
        model_level.join_groups()
    if priorities := getattr(getattr(config, "kernel_config", None), "ir_op_priority", None):
        priorities.set_default()  # as a worker does
    calls = [items_of(config, load) for load in loads]
    build_of = {variant: build for build, shared in BUILDS.items() for variant in shared}
    for (build, tp), wanted in itertools.groupby(cells, lambda cell: (build_of[cell[0]], cell[1])):
        if build != PATCHED:
            registry.uninstall()
        with Edits() as edits:
            edits.set(config.parallel_config, "tensor_parallel_size", tp)
            if dist.get_world_size() < tp:
                pretend_peers(SpinningGroup(tp), edits)
            if build == DATA:
                edits.set(config.model_config.multimodal_config, "mm_encoder_tp_mode", "data")
            for variant, figures in _time_build(config, build, [variant for variant, _ in wanted], calls):
                if dist.get_rank() == 0:
                    variants.note(journal, (variant, tp), figures)


def _has_data_mode(config: Any) -> bool:
    from vllm.model_executor.model_loader import get_model_architecture

    is_declared = getattr(config.model_config._model_info, data_flag.DATA_FLAG, False)
    return is_declared and getattr(get_model_architecture(config.model_config)[0], "supports_encoder_tp_data", False)


def items_of(config: Any, load: Load) -> list[Item]:
    """Return copies of one photograph, preprocessed by vLLM and already on the device."""
    _, item = sample.item_of(config.model_config, images.photograph(*(load.size or PACKED_SIZE)))
    for field in item.values():
        if isinstance(field.data, torch.Tensor) and not getattr(field.field, "keep_on_cpu", False):
            field.data = field.data.to(config.device_config.device)
    return [("image", item)] * load.items


def _time_build(config: Any, build: str, wanted: list[str], calls: list[list[Item]]) -> Iterator[tuple[str, Figures]]:
    """Build the model once, and yield the figures of each of the `wanted` variants."""
    if build == DATA and not _has_data_mode(config):
        yield from dict.fromkeys(wanted).items()
        return
    device, on_gpu = torch.empty(0, device=config.device_config.device).device, torch.cuda.is_available()
    gc.collect()
    before, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    config.compilation_config.static_forward_context.clear()
    with model_level.current(config):
        model = model_level.get_model(config)
        encoder = native_encoder_of(model)

        encode = partial(sample.encode, model, device=device)
        with torch.inference_mode():
            for items in calls:  # as vLLM's profiling run
                encoder.warm_up(items, encode, device) if encoder else encode(items)
            held = sum(each.take(sys.maxsize) for each in memory.reservations_of(model)) if on_gpu else 0
            weights = sum(param.nbytes for param in model.parameters() if not param.is_meta)
            common = {"setup_s": time.perf_counter() - start, "weights_mb": weights / 1e6, "kv_cache_mb": held / 1e6}
            run = (lambda items: encoder.execute(items, encode, device)) if encoder else encode
            for variant in wanted:
                if variant == build:
                    yield variant, [{**common, **_time(partial(run, items), before)} for items in calls]
                else:
                    yield variant, _time_stock_graphs(config, model, device, calls)


def _time_stock_graphs(config: Any, model: Any, device: torch.device, calls: list[list[Item]]) -> Figures:
    if not stock_graphs.are_supported(model):
        return None
    graphs = stock_graphs.StockGraphs(config, model, device)
    graphs.capture(calls)
    return [{"replayed": graphs.replays(x), "ms": median_ms(partial(graphs.encode, x), True)} for x in calls]


def _time(call: Callable[[], Any], memory_before: int) -> dict[str, Any]:
    published: list[records.Record] = []
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with overridden([Override(events.readers, "bench", published.append)]):
        call()
    split = next((record.split for record in published if isinstance(record, records.CallRecord)), STOCK)
    peak = {"peak_mb": (torch.cuda.max_memory_allocated() - memory_before) / 1e6} if on_gpu else {}
    return {"split": split, **peak, "ms": median_ms(call, on_gpu)}
