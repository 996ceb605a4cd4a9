"""Times the encoder of a native model, built by vLLM with its default compilation settings."""

from __future__ import annotations

import copy
import gc
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...distributed.group import Group, TorchGroup
from ...encoder.overrides import Override, overridden
from ...encoder.strategies.data_parallel.on_replica import OnReplica
from ...integration.compat import sample
from ...integration.compat.encoder_runner import Item
from ...integration.compat.vllm_group import VllmGroup
from ...integration.encoders import data_flag
from ...integration.encoders.native.encoder import native_encoder_of
from ...integration.encoders.native.full_build import SPLIT_BY_ANOTHER_PATCH
from ...integration.worker import memory
from ...patching.edits import Edits
from ...patching.registry import registry
from ...telemetry import events, records
from .. import images, model_level, runners
from .projection import ProjectedGroup
from .subject import PACKED_SIZE, Load
from .timing import STOCK, median_ms

STOCK_DATA = "stock with its data flag"
Figures = list[dict[str, Any]]  # for each load


def has_native_tower(engine_args: Mapping[str, Any]) -> bool:
    """Return whether vLLM has a class for this model's tower, and can batch items as this module does."""
    from vllm.engine.arg_utils import EngineArgs

    runners.engine_defaults()
    config = EngineArgs(**engine_args).create_model_config()
    if not (sample.is_possible() and config.is_multimodal_model):
        return False
    name = config._model_info.architecture
    return not (data_flag.tower_patch(name) or name in SPLIT_BY_ANOTHER_PATCH or name.startswith("MiniCPM"))


def projected(engine_args: Mapping[str, Any], sizes: Sequence[int], loads: Sequence[Load], with_stock: bool) -> Any:
    """Time the first rank of each TP size on one GPU. Return {variant: {size: figures}}."""
    torch.cuda.set_device(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return _variants(engine_args, [ProjectedGroup(size) for size in sizes], loads, with_stock)


def on_real_ranks(engine_args: Mapping[str, Any], loads: Sequence[Load], with_stock: bool) -> Any:
    return _variants(engine_args, [TorchGroup()], loads, with_stock)


def _variants(engine_args: Mapping[str, Any], groups: Sequence[Group], loads: Sequence[Load], with_stock: bool) -> Any:
    config = runners.engine_config({**engine_args, "load_format": "dummy"})
    config.model_config.multimodal_config.mm_encoder_only = True  # as an option, it would change the compilation
    config.parallel_config.tensor_parallel_size = dist.get_world_size()
    with model_level.current(config):
        model_level.join_groups()
    if priorities := getattr(getattr(config, "kernel_config", None), "ir_op_priority", None):
        priorities.set_default()  # as a worker does
    calls = [items_of(config, load) for load in loads]
    results = {"patched": {group.world_size: _measure(config, group, calls) for group in groups}}
    if with_stock:
        registry.uninstall()
        results[STOCK] = {group.world_size: _measure(config, group, calls) for group in groups}
        if getattr(config.model_config._model_info, data_flag.DATA_FLAG, False) and _has_data_mode(config):
            config.model_config.multimodal_config.mm_encoder_tp_mode = "data"
            results[STOCK_DATA] = {
                group.world_size: _measure(config, group, calls) for group in groups if group.world_size > 1
            }
    return results


def _has_data_mode(config: Any) -> bool:
    from vllm.model_executor.model_loader import get_model_architecture

    return bool(getattr(get_model_architecture(config.model_config)[0], "supports_encoder_tp_data", False))


def items_of(config: Any, load: Load) -> list[Item]:
    """Return copies of one photograph, preprocessed by vLLM and already on the device."""
    _, item = sample.item_of(config.model_config, images.photograph(*(load.size or PACKED_SIZE)))
    for field in item.values():
        if isinstance(field.data, torch.Tensor) and not getattr(field.field, "keep_on_cpu", False):
            field.data = field.data.to(config.device_config.device)
    return [("image", item)] * load.items


def _measure(config: Any, group: Group, calls: Sequence[list[Item]]) -> Figures:
    device, on_gpu = torch.empty(0, device=config.device_config.device).device, torch.cuda.is_available()
    gc.collect()
    before, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    config.compilation_config.static_forward_context.clear()
    with _as_first_rank(group, config), model_level.current(config):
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
            return [{**common, **_time(lambda: run(items), group, before)} for items in calls]  # noqa: B023


def _time(call: Callable[[], Any], group: Group, memory_before: int) -> dict[str, Any]:
    published: list[records.Record] = []
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with overridden([Override(events.readers, "bench", published.append)]):
        call()
    split = next((record.split for record in published if isinstance(record, records.CallRecord)), STOCK)
    peak = {"peak_mb": (torch.cuda.max_memory_allocated() - memory_before) / 1e6} if on_gpu else {}
    return {"split": split, **peak, "ms": median_ms(call, on_gpu, group.clock)}


@contextmanager
def _as_first_rank(group: Group, config: Any) -> Iterator[None]:
    """Make vLLM's TP group, and the shim's view of it, add published times to a projected group's clock."""
    from vllm.distributed import parallel_state

    def all_gather(local: torch.Tensor, dim: int = -1) -> torch.Tensor:
        rows = local.new_empty(group.world_size, *local.shape)
        group.all_gather_into(rows.view(-1).view(torch.uint8), local.contiguous().view(-1).view(torch.uint8))
        return rows.movedim(0, dim % local.dim()).flatten(dim % local.dim(), dim % local.dim() + 1)

    with Edits() as edits:
        if isinstance(group, ProjectedGroup):
            tp_group = copy.copy(parallel_state.get_tp_group())
            tp_group.world_size, tp_group.ranks = group.world_size, list(range(group.world_size))
            edits.set(parallel_state, "_TP", tp_group)
            edits.set(config.parallel_config, "tensor_parallel_size", group.world_size)
            edits.set(type(tp_group), "all_reduce", lambda self, x: group.all_reduce(x) if self.world_size > 1 else x)
            edits.set(
                type(tp_group), "all_gather", lambda self, x, dim=-1: all_gather(x, dim) if self.world_size > 1 else x
            )
            edits.set(
                VllmGroup,
                "all_gather_object",
                lambda self, message: group.all_gather_object(message)[: self.world_size],
            )
            edits.set(VllmGroup, "all_gather_into", lambda _, rows, local: group.all_gather_into(rows, local))
            edits.set(VllmGroup, "clock", lambda _: group.clock())
            edits.set(VllmGroup, "barrier", lambda *_: None)
            # Without peers, neither the replica nor stock's shard gives real features.
            edits.set(OnReplica, "_compare_with_stock", lambda *_: None)
        yield
