"""Towers on the Transformers backend, from vLLM 0.10 on.

The backend swaps every layer of the Hugging Face model for one of its own. The tower and its
projector are hidden while it does that and split afterwards, so the language model keeps vLLM's plan.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...encoder.analysis import discover
from ...encoder.splits import items as data
from ...encoder.tower import Tower
from ...hooks.edits import Edits, need
from ...hooks.patch import NotNeeded
from .. import backport as vlm_backport
from ..compat.communicator import VllmRanks
from ..compat.layers import is_quantized, is_skipped
from ..compat.options import Engine
from . import build as towers

PATCH = "transformers-towers"
GRAPHED_ITEMS = 4  # fewer than for timm: these towers often return every layer's output


def apply(module: ModuleType, edits: Edits) -> None:
    if vlm_backport.is_needed():
        raise NotNeeded("this backend serves text only; transformers-vlm adds images and splits their towers")
    backend = need(module, "Base", "TransformersBase", "TransformersModel")
    method = need(backend, "replace_modules", "recursive_replace", "tensor_parallel").__name__
    edits.wrap(backend, method, _replace_layers)


def _replace_layers(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    model, engine = backend.model, Engine(getattr(backend, "vllm_config", None))
    if engine.multimodal is None or VllmRanks().size == 1:
        return original(backend, *args, **kwargs)
    names = discover.towers(model)
    hidden = [*names, *dict.fromkeys(p for name in names for p in discover.projectors(model, name))]
    obstacle = engine.obstacle or _obstacle(model, engine, hidden)
    if obstacle:
        towers.step_aside(PATCH, engine, obstacle)
        return original(backend, *args, **kwargs)
    with _hiding(model, hidden):
        result = original(backend, *args, **kwargs)
    split = split_all(PATCH, engine, model, names, "model.")
    for name in hidden:
        _use_vllm_convolutions(model.get_submodule(name))
        materialize(model.get_submodule(name))
    if split and hasattr(backend, "embed_multimodal"):
        _share_images(backend, split[0])
    return result


def _obstacle(model: nn.Module, engine: Engine, hidden: list[str]) -> str | None:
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


def split_all(patch: str, engine: Engine, model: nn.Module, names: list[str], prefix: str) -> list[Tower]:
    """Split the towers `names` of a Hugging Face model, and in weights mode their projectors too."""
    found = [towers.split(patch, engine, model.get_submodule(n), prefix + n, GRAPHED_ITEMS) for n in names]
    split = [tower for tower in found if tower]
    for tower in split:
        tower.states_read = discover.states_read(model)
    if split and split[0].mode == "weights":
        for name in discover.projectors(model, names[0]):
            if sum(isinstance(m, nn.Linear) for m in model.get_submodule(name).modules()) > 1:
                towers.split(patch, engine, model.get_submodule(name), prefix + name, 0, "weights")
    return split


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


def _use_vllm_convolutions(root: nn.Module) -> None:
    """vLLM works around PyTorch releases whose Conv3d is very slow."""
    replace = getattr(sys.modules.get("vllm.model_executor.models.transformers.utils"), "replace_conv_class", None)
    for parent in list(root.modules()) if replace else ():
        for name, child in list(parent.named_children()):
            if replace and isinstance(child, nn.Conv3d):
                setattr(parent, name, replace(child))


def spreads_evenly(tower: Tower, costs: Sequence[int]) -> bool:
    """Whether to share out whole images, projector included, instead of the tower's tiles."""
    if not tower.sharing or tower.graphs.most and tower.device.type == "cuda":  # all ranks capture first
        return False
    loads = [sum(costs[i] for i in share) for share in data.assign(costs, tower.ranks.size)]
    return max(loads) <= 1.25 * sum(loads) / len(loads)


def _share_images(backend: Any, tower: Tower) -> None:
    stock = backend.embed_multimodal

    def embed_multimodal(**inputs: Any) -> Any:
        patches = inputs.get("num_image_patches")
        if not isinstance(patches, torch.Tensor) or inputs.get("image_embeds") is not None:
            return stock(**inputs)
        counts, ones = patches.flatten().tolist(), [1] * patches.numel()
        sized = {name: len(value) for name, value in inputs.items() if isinstance(value, (torch.Tensor, list))}
        rows = {name: ones if length == len(ones) else counts for name, length in sized.items()}
        costs = inputs.get("num_image_tokens", patches).flatten().tolist()
        if any(sized[name] != sum(rows[name]) for name in rows) or not spreads_evenly(tower, costs):
            return stock(**inputs)

        def encode(items: list[int]) -> Any:
            return stock(**{**inputs, **{name: data.take(inputs[name], rows[name], items) for name in rows}})

        return towers.share(tower, costs, encode)

    backend.embed_multimodal = embed_multimodal
