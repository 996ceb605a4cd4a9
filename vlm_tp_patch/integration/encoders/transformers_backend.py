"""Towers on the Transformers backend, from vLLM 0.10 on.

The backend swaps every layer of the Hugging Face model for one of its own. The tower and its
projector are hidden while it does that and split afterwards, so the language model keeps vLLM's plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.sync import run_or_fall_back
from ...encoder.inspect import discover
from ...encoder.inspect.items import take
from ...encoder.options import GRAPHED_TRANSFORMERS_ITEMS
from ...encoder.tower import Planned, Tower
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


def apply(module: ModuleType, edits: Edits) -> None:
    if legacy_backend.is_needed():
        raise NotNeeded("this backend serves text only; transformers-vlm adds images and splits their towers")
    backend_class, method = releases.layer_swapping(module)
    edits.wrap(backend_class, method, rebuild.optional(edits, _replace_layers))
    fused_checkpoints.apply(backend_class, edits)


def _replace_layers(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    model, engine = backend.model, VllmConfigView(getattr(backend, "vllm_config", None))
    if engine.multimodal is None or VllmGroup(engine).world_size == 1:
        return original(backend, *args, **kwargs)
    names = discover.towers(model)
    hidden = [*names, *dict.fromkeys(p for name in names for p in discover.projectors(model, name))]
    stays_stock = build.steps_aside(PATCH, engine, lambda: _obstacle(model, engine, hidden))
    planned = None if stays_stock else plan(PATCH, engine, model, names)
    if planned is None:
        result, whole = quantized_towers.build(PATCH, engine, model, hidden, lambda: original(backend, *args, **kwargs))
        if whole and hasattr(backend, "embed_multimodal"):
            _share_in_embed_multimodal(backend, whole.tower, whole.share_images)
        return result
    with _hiding(model, hidden):
        result = original(backend, *args, **kwargs)
    towers = planned.apply()
    layout.mark(backend if isinstance(backend, nn.Module) else model)  # on 0.10.0 it is a plain helper
    for name in hidden:
        releases.use_vllm_convolutions(model.get_submodule(name))
        materialize(model.get_submodule(name))
    if towers and hasattr(backend, "embed_multimodal"):
        _share_in_embed_multimodal(backend, towers[0], partial(share_images, towers[0]))
    return result


def _obstacle(model: nn.Module, engine: VllmConfigView, hidden: list[str]) -> str | None:
    if not hidden:
        skipped = any(map(is_skipped, model.modules()))
        return "vLLM does not run it here" if skipped else "none was found; see register_plan()"
    if engine.get("lora_config"):
        return "LoRA needs vLLM's own layers"
    quant_config = engine.get("quant_config")
    for name in hidden if quant_config else ():
        for prefix, layer in model.get_submodule(name).named_modules(prefix=f"model.{name}"):
            if isinstance(layer, nn.Linear) and is_quantized(layer, quant_config, prefix):
                return f"{prefix} is quantized"
    return None


@contextmanager
def _hiding(model: nn.Module, names: list[str]) -> Iterator[None]:
    places = [(model.get_submodule(name.rpartition(".")[0])._modules, name.rpartition(".")[2]) for name in names]
    kept = [children[key] for children, key in places]
    for children, key in places:
        children[key] = nn.Identity()
    try:
        yield
    finally:
        for (children, key), module in zip(places, kept):
            children[key] = module


def plan(patch: str, engine: VllmConfigView, model: nn.Module, names: list[str]) -> Planned | None:
    """For the towers `names` of a Hugging Face model, and in weights mode for their projectors too."""

    def by_vllms_names(paths: list[str]) -> dict[str, nn.Module]:
        return {PREFIX + path: model.get_submodule(path) for path in paths}

    def has_two_linears(path: str) -> bool:
        return sum(isinstance(m, nn.Linear) for m in model.get_submodule(path).modules()) > 1

    towers = build.plan(patch, engine, by_vllms_names(names), GRAPHED_TRANSFORMERS_ITEMS)
    if towers is None or not towers.towers or towers.towers[0].plan.mode != "weights":
        return towers
    paths = list(filter(has_two_linears, discover.projectors(model, names[0])))
    projectors = build.plan(patch, engine, by_vllms_names(paths), 0, "weights")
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


def share_images(
    tower: Tower, costs: Sequence[int], encode: Callable[[list[int]], Any], host: nn.Module
) -> list[torch.Tensor] | None:
    """Shares out whole images, projector included, if they spread evenly. On None the tower shares their tiles.

    The first call is always the tower's: in it all ranks run the trial and capture, and vLLM measures the memory.
    """
    runner = tower.runner
    return runner.share(costs, encode, host) if runner.has_run and runner.spreads(costs) else None


def _share_in_embed_multimodal(backend: Any, tower: Tower, share: Callable[..., Any]) -> None:
    stock = backend.embed_multimodal

    def try_sharing(inputs: dict[str, Any]) -> Any:
        images = releases.images_in(inputs) if tower.runner.can_share else None
        if images is None:
            return None

        def encode(chosen: list[int]) -> Any:
            return stock(**{**inputs, **{name: take(inputs[name], rows, chosen) for name, rows in images.rows.items()}})

        return share(images.costs, encode, backend)

    def embed_multimodal(**inputs: Any) -> Any:
        shared = run_or_fall_back(tower.runner.group, lambda: try_sharing(inputs), lambda: None, tower.runner.fail)
        return stock(**inputs) if shared is None else shared

    backend.embed_multimodal = embed_multimodal
