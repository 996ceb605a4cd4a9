"""The patch for towers on the Transformers backend, from vLLM 0.10 on.

The backend swaps every layer of the Hugging Face model for one of its own. The tower and its
projector are hidden while it does that and split afterwards, so the language model keeps vLLM's plan.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.sync import run_or_fall_back
from ...encoder.batch import ItemBatch
from ...encoder.inspect import discover
from ...encoder.inspect.items import take
from ...encoder.options import GRAPHED_TRANSFORMERS_ITEMS
from ...encoder.overrides import Override, apply_overrides, overridden
from ...encoder.strategies.base import Strategy
from ...encoder.strategies.baseline import StockReplicated
from ...encoder.strategies.data_parallel import MAX_PADDING
from ...encoder.strategies.data_parallel.items import ItemDataParallel
from ...encoder.tower import Tower
from ...encoder.tower_plan import PlannedTowers
from ...patching.edits import Edits
from ...patching.patch import NotNeeded
from .. import legacy_backend
from ..compat import backend as releases
from ..compat.config_view import VllmConfigView
from ..compat.layers import is_quantized, is_skipped
from ..compat.vllm_group import VllmGroup
from ..model_build import rebuild
from ..weights import layout
from . import build, fused_checkpoints, quantized_towers

PATCH = "transformers-towers"
PREFIX = "model."  # of the Hugging Face model's names, in vLLM's
MAX_IMBALANCE, MAX_IMBALANCE_WITH_SEQUENCE_PARALLELISM = 1.25, 1.1  # the busiest rank's images over the mean


def apply(module: ModuleType, edits: Edits) -> None:
    if legacy_backend.is_needed():
        raise NotNeeded("this backend serves text only; transformers-vlm adds images and splits their towers")
    backend_class, method = releases.layer_swapping(module)
    edits.wrap(backend_class, method, rebuild.optional(edits, _replace_layers))
    fused_checkpoints.apply(backend_class, edits)


def _replace_layers(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    model, config = backend.model, VllmConfigView(getattr(backend, "vllm_config", None))
    if config.multimodal is None or VllmGroup(config).world_size == 1:
        return original(backend, *args, **kwargs)
    names = discover.towers(model)
    hidden = [*names, *dict.fromkeys(p for name in names for p in discover.projectors(model, name))]
    stays_stock = build.steps_aside(PATCH, config, lambda: _obstacle(model, config, hidden))
    planned = None if stays_stock else plan(PATCH, config, model, names)
    if planned is None:
        result, tower = quantized_towers.build(PATCH, config, model, hidden, lambda: original(backend, *args, **kwargs))
        if tower and hasattr(backend, "embed_multimodal"):
            _run_images_data_parallel(backend, tower, is_quantized=True)
        return result
    with _hiding(model, hidden):
        result = original(backend, *args, **kwargs)
    towers = planned.apply()
    layout.mark(backend if isinstance(backend, nn.Module) else model)  # on 0.10.0 it is a plain helper
    for name in hidden:
        releases.use_vllm_convolutions(model.get_submodule(name))
        materialize(model.get_submodule(name))
    if towers and towers[0].is_replicated and hasattr(backend, "embed_multimodal"):
        _run_images_data_parallel(backend, towers[0], is_quantized=False)
    return result


def _obstacle(model: nn.Module, config: VllmConfigView, hidden: list[str]) -> str | None:
    if not hidden:
        skipped = any(map(is_skipped, model.modules()))
        return "vLLM does not run it here" if skipped else "none was found; see register_plan()"
    if config.get("lora_config"):
        return "LoRA needs vLLM's own layers"
    quant_config = config.get("quant_config")
    for name in hidden if quant_config else ():
        for prefix, layer in model.get_submodule(name).named_modules(prefix=f"model.{name}"):
            if isinstance(layer, nn.Linear) and is_quantized(layer, quant_config, prefix):
                return f"{prefix} is quantized"
    return None


def _hiding(model: nn.Module, paths: list[str]) -> AbstractContextManager[None]:
    places = [path.rpartition(".") for path in paths]
    return overridden([Override(model.get_submodule(parent), name, nn.Identity()) for parent, _, name in places])


def plan(patch: str, config: VllmConfigView, model: nn.Module, names: list[str]) -> PlannedTowers | None:
    """Plan the towers `names` of a Hugging Face model, and in weights mode for their projectors too."""

    def by_vllms_names(paths: list[str]) -> dict[str, nn.Module]:
        return {PREFIX + path: model.get_submodule(path) for path in paths}

    def has_two_linears(path: str) -> bool:
        return sum(isinstance(m, nn.Linear) for m in model.get_submodule(path).modules()) > 1

    towers = build.plan(patch, config, by_vllms_names(names), GRAPHED_TRANSFORMERS_ITEMS)
    if towers is None or not towers.towers or towers.towers[0].plan.mode != "weights":
        return towers
    paths = list(filter(has_two_linears, discover.projectors(model, names[0])))
    projectors = build.plan(patch, config, by_vllms_names(paths), 0, "weights")
    return None if projectors is None else towers + projectors


def materialize(root: nn.Module) -> None:
    """Give meta parameters memory on the default device. vLLM's own pass would drop their loaders."""
    made: dict[torch.Tensor, nn.Parameter] = {}
    for module in root.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            if param.is_meta:
                if param not in made:
                    made[param] = nn.Parameter(torch.empty(param.shape, dtype=param.dtype), requires_grad=False)
                    vars(made[param]).update(vars(param))
                setattr(module, name, made[param])


def image_strategies(tower: Tower, model: nn.Module) -> list[Strategy[ItemBatch]]:
    """Return the strategies for entire images. In the baseline, the tower spreads their tiles or tokens itself."""
    imbalance = MAX_IMBALANCE_WITH_SEQUENCE_PARALLELISM if tower.has_sequence_parallelism else MAX_IMBALANCE
    state = tower.executor.state
    return [ItemDataParallel(state, model), StockReplicated(state, imbalance / tower.group.world_size)]


def _run_images_data_parallel(backend: Any, tower: Tower, is_quantized: bool) -> None:
    """Make a batch of the images in `embed_multimodal`, so that the projector is data-parallel too.

    vLLM's profiling run comes first, and is left to the tower, which validates and captures in it. A quantized tower
    has neither; there, any call that is larger than all before it runs stock's way, so that vLLM sees its memory.
    """
    stock, state = backend.embed_multimodal, tower.executor.state
    strategies = image_strategies(tower, backend)
    if is_quantized:
        strategies[-1] = StockReplicated(state)

    def batch_of(inputs: dict[str, Any]) -> ItemBatch | None:
        images = releases.images_in(inputs) if is_quantized or not tower.needs_warm_up else None
        if images is None:
            return None

        def encode(chosen: list[int]) -> Any:
            return stock(**{**inputs, **{name: take(inputs[name], rows, chosen) for name, rows in images.rows.items()}})

        batch = ItemBatch("encoder", images.costs, encode, tower.device, partial(stock, **inputs))
        if is_quantized:
            total = sum(images.costs)
            batch.max_padded_size = 0 if state.note_call(batch.name, total) else MAX_PADDING * total
        return batch

    def embed_multimodal(**inputs: Any) -> Any:
        batch = run_or_fall_back(tower.group, partial(batch_of, inputs), lambda: None, tower.executor.disable)
        return stock(**inputs) if batch is None else tower.executor.execute(batch, strategies)

    apply_overrides([Override(backend, "embed_multimodal", embed_multimodal)])
