"""Builds the model on the meta device, with other counts and for any number of ranks, and leaves no trace of it."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...encoder.overrides import overridden
from ...patching.edits import Edits
from ...patching.modules import MODELS
from ...patching.registry import registry
from ..compat import tower_marks
from ..compat.collectives import pretended_group, single_rank_group
from ..compat.introspection import arguments, lookup
from ..compat.layers import cuts_a_group, sums_a_whole_shared_expert
from ..compat.loading import keep_scalars_readable
from ..model_build import rebuild
from ..model_build.stages import ModelBuild, without_stages
from . import counts
from .counts import Changes


def on_meta(build: ModelBuild, changes: Changes, size: int = 1, quantized: bool = True) -> nn.Module:
    """Return the model as stock would build it for the first of `size` ranks, had the checkpoint these counts."""
    model_config = counts.padded(build.model_config, changes)
    if not quantized:
        _replace(model_config, quantization=None, quantization_config=None)
    changed: dict[str, dict[str, Any]] = {
        "parallel_config": {"tensor_parallel_size": size},
        "device_config": {"device": torch.device("meta")},
        "compilation_config": {"mode": 0, "level": 0, "static_forward_context": {}, "static_all_moe_layers": []},
    }
    parts = {name: _replace(copy.copy(build.config.get(name)), **fields) for name, fields in changed.items()}
    parts["quant_config"] = copy.deepcopy(build.config.get("quant_config")) if quantized else None
    with _isolated(), pretended_group(size), building_padded(build, model_config, changes, towers_on_one_rank=True):
        return build.with_configs(model_config=model_config, **parts).call_vllm().eval()


def failure(build: ModelBuild, changes: Changes, size: int) -> Exception | None:
    """Return why the model can't be built for `size` ranks with these counts, if it can't."""
    try:
        check_shards(on_meta(build, changes, size), size)
    except Exception as error:
        return error
    return None


def check_shards(model: nn.Module, size: int) -> None:
    """Raise for what vLLM builds without an error, but computes wrongly on `size` ranks."""
    for name, layer in model.named_modules():
        if cuts_a_group(layer):
            raise ValueError(f"a rank would get part of a quantization group of {name}")
        if size > 1 and sums_a_whole_shared_expert(layer):
            raise ValueError(f"the shared expert of {name} is not sharded, and would count {size} times")


@contextmanager
def building_padded(
    build: ModelBuild, model_config: Any, changes: Changes, towers_on_one_rank: bool = False
) -> Iterator[None]:
    """Enclose a build from the padded `model_config`.

    Towers get the checkpoint's counts: a projector may take its width from the MLP, as NVLM's does.
    """
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    @contextmanager
    def building_a_tower(*_: Any) -> Iterator[None]:
        with overridden(unpadded), ExitStack() as stack:
            if towers_on_one_rank:
                stack.enter_context(single_rank_group())
            yield

    def replicate_if_gathered(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        """Replicate a layer that TP does not divide if its output is gathered anyway, as Gemma 4 has one."""
        from vllm.distributed import get_tensor_model_parallel_world_size

        given = arguments(original, layer, *args, **kwargs)
        is_gathered = type(layer) is ColumnParallelLinear and given["gather_output"] and "disable_tp" in given
        if is_gathered and given["output_size"] % get_tensor_model_parallel_world_size():
            kwargs["disable_tp"] = True
        original(layer, *args, **kwargs)

    unpadded = counts.restoring(model_config.hf_text_config, build.model_config.hf_text_config, changes)
    interface = getattr(sys.modules.get(f"{MODELS}.interfaces"), "SupportsMultiModal", None)
    with Edits() as edits, ExitStack() as stack:
        _forget_traced_sizes()
        stack.callback(_forget_traced_sizes)
        if changes:
            edits.wrap(ColumnParallelLinear, "__init__", replicate_if_gathered)
        if hasattr(interface, tower_marks.MARK):
            stack.enter_context(tower_marks.following(interface, building_a_tower))
        yield


def _forget_traced_sizes() -> None:
    """The Transformers backend traces each class of layer once, and keeps the sizes of its queries and keys."""
    if cache := lookup(sys.modules.get(f"{MODELS}.transformers.fuser"), "get_fusers.cache"):
        cache.clear()


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep a build on the meta device, out of the process's caches and counts, and away from the other patches."""
    from vllm import config
    from vllm.model_executor.layers import rotary_embedding

    with Edits() as edits, torch.device("meta"), without_stages(), rebuild.as_stock():
        edits.set(rotary_embedding, "_ROPE_DICT", {})
        edits.set(registry, "note", lambda *_, **__: None)
        edits.wrap(nn.Module, "to", lambda _, module, *args, **kwargs: module)
        keep_scalars_readable(edits)
        if hasattr(home := getattr(config, "vllm", config), "replace"):  # a submodel's config would be checked anew
            edits.set(home, "replace", lambda old, **fields: _replace(copy.copy(old), **fields))
        if offloader := sys.modules.get("vllm.model_executor.offloader.base"):
            edits.set(offloader, "_instance", offloader.NoopOffloader())
        elif utils := sys.modules.get(f"{MODELS}.utils"):
            edits.set(utils, "_CPU_OFFLOAD_MAX_BYTES", 0)
        yield


def _replace(config: Any, **fields: Any) -> Any:
    """Set those of `fields` that this release's config has. Old releases pass only some configs, so it may be None."""
    for name in fields.keys() & getattr(config, "__dict__", {}).keys():
        vars(config)[name] = None if vars(config)[name] is None else fields[name]
    return config
