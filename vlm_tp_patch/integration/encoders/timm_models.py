"""The patches for the vLLM models whose vision towers come from timm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported, run_or_fall_back
from ...encoder.batch import ItemBatch
from ...encoder.inspect.items import take
from ...encoder.options import GRAPHED_ITEMS
from ...encoder.overrides import Override, apply_overrides, overridden
from ...encoder.strategies.base import Strategy
from ...encoder.strategies.baseline import StockReplicated
from ...encoder.strategies.data_parallel.items import ItemDataParallel
from ...encoder.tower import Tower
from ...patching.edits import Edits, need
from ...patching.patch import UNSUPPORTED, Absent
from ...patching.registry import registry
from ..compat.config_view import VllmConfigView
from ..compat.layers import is_skipped, is_timm_model
from ..model_build import rebuild
from ..weights import layout
from . import build, quantized_timm

STOCK_SPLIT = "patch_vit_for_tp"  # DeepSeek-VL2's method that shards the MLPs alone
SLICE_FIELDS = ("pixel_values", "tgt_sizes")


def deepseek_vl2(module: ModuleType, edits: Edits) -> None:
    _split_when_built("deepseek-vl2", need(module, "DeepseekVLV2ForCausalLM"), edits)


def openvla(module: ModuleType, edits: Edits) -> None:
    _split_when_built("openvla", need(module, "OpenVLAForActionPrediction"), edits)


def minicpm_v(module: ModuleType, edits: Edits) -> None:
    if not hasattr(module, "MiniCPMVBaseModel") and hasattr(module, "MiniCPMV"):
        raise Absent("this vLLM has no class for MiniCPM-V 2.0")
    model_class = need(module, "MiniCPMV2_0", "MiniCPMV2")
    need(model_class, "get_vision_hidden_states")
    # Slices come in too many sizes for CUDA graphs.
    _split_when_built("minicpm-v", model_class, edits, graphed_items=0, then=_run_slices_data_parallel)


def _split_when_built(
    patch: str,
    model_class: type,
    edits: Edits,
    graphed_items: int = GRAPHED_ITEMS,
    then: Callable[[Any, Tower], None] | None = None,
) -> None:
    def construct(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
        config = VllmConfigView(kwargs.get("vllm_config"))
        if build.steps_aside(patch, config):
            return original(model, *args, **kwargs)
        with _deferring_stocks_split(model) as stocks_splits:
            original(model, *args, **kwargs)
        found = {name: module for name, module in model.named_modules() if is_timm_model(module)}
        if stocks_splits and build.steps_aside(
            patch, config, lambda: quantized_timm.obstacle(config.vllm_config, found)
        ):
            planned = None
        elif found:
            planned = build.plan(patch, config, found, graphed_items)
        elif any(map(is_skipped, model.children())):
            return registry.note(patch, f"{patch} has nothing to split: vLLM does not run the tower here")
        else:
            planned = None
            config.withdraw_data_mode()
            registry.give_up(patch, UNSUPPORTED, f"{model_class.__name__} has no timm tower")
        if planned is None:
            for split in stocks_splits:
                split()
            return
        if stocks_splits:
            layout.mark(model)
        for tower in planned.apply():
            if then:
                then(model, tower)

    edits.wrap(model_class, "__init__", rebuild.optional(edits, construct))


@contextmanager
def _deferring_stocks_split(model: nn.Module) -> Iterator[list[Callable[[], Any]]]:
    """Yield the calls of stock's split, unmade. They work in place, so they can follow if our split fails."""
    calls: list[Callable[[], Any]] = []

    def defer(tower: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        calls.append(partial(getattr(type(model), STOCK_SPLIT), model, tower, *args, **kwargs))
        return tower

    with overridden([Override(model, STOCK_SPLIT, defer)]):
        yield calls


def _run_slices_data_parallel(model: Any, tower: Tower) -> None:
    """Make MiniCPM-V's slices a batch one level above the tower, which stock calls once for each slice."""
    stock, state = model.get_vision_hidden_states, tower.executor.state
    strategies: list[Strategy[ItemBatch]] = [ItemDataParallel(state, model), StockReplicated(state, math.inf)]

    def batch_of(data: Any) -> ItemBatch:
        fields = data if isinstance(data, dict) else vars(data)
        slices = fields["pixel_values"]
        given = [name for name in SLICE_FIELDS if fields.get(name) is not None]

        def encode(items: list[int]) -> Any:
            return stock(_Slices({name: take(fields[name], [1] * len(slices), items) for name in given}))

        return ItemBatch("encoder", [piece.numel() for piece in slices], encode, tower.device, partial(stock, data))

    def get_vision_hidden_states(data: Any) -> torch.Tensor:
        batch = run_or_fall_back(tower.group, partial(batch_of, data), lambda: None, tower.executor.disable)
        output = stock(data) if batch is None else tower.executor.execute(batch, strategies)
        return torch.stack(output) if isinstance(output, list) else output

    if tower.is_replicated:
        apply_overrides([Override(model, "get_vision_hidden_states", get_vision_hidden_states)])


class _Slices(dict[str, Any]):
    """The slices of all images, with nothing that tells one image's from the next's.

    vLLM's contract makes images independent. For code that can't tell them apart, so are their slices.
    """

    def __missing__(self, name: str) -> Any:
        raise Unsupported(f"it reads {name}, so one image's slices may affect each other")

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, default) if name in SLICE_FIELDS else self[name]
