"""Builds a model with its padded counts, and pads each weight on its way in."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...encoder import pytree
from ...encoder.overrides import Override, overridden
from ...patching.edits import Edits
from ...patching.modules import MODELS
from ...telemetry.records import summary_of
from ..compat import tower_marks
from ..compat.layers import cuts_a_group
from ..compat.loading import set_weight_loader
from ..model_build.stages import ModelBuild, Proceed, add_stage
from .decide import REFUSAL, padded, padding_of
from .plan import COUNTS, PROJECTIONS, Counts, Padding


def apply(loader: ModuleType, edits: Edits) -> None:
    def stage(build: ModelBuild, proceed: Proceed) -> nn.Module:
        padding = refusal = None
        with edits.fall_back_on_error():
            padding, refusal = padding_of(build.model_config), getattr(build.model_config, REFUSAL, None)
        # A config that has the padded counts is a submodel's: the build of the outer model pads its weights.
        if padding and Counts.of(build.model_config.hf_text_config) != padding.after:
            return _build_padded(build, proceed, padding)
        model = proceed()
        if refusal and any(map(cuts_a_group, model.modules())):
            raise ValueError(refusal)
        return model

    add_stage(loader, edits, stage)


def _build_padded(build: ModelBuild, proceed: Proceed, padding: Padding) -> nn.Module:
    """Build the model from a padded copy of its config, and make its weight loaders pad the checkpoint's tensors."""
    model_config = padded(build.model_config)
    with _towers_unpadded(padding, model_config.hf_text_config):
        model = proceed(build.with_model_config(model_config))
    _pad_on_loading(model, padding)
    _unpad_configs_while_loading(model, padding)
    if hasattr(build.loader, "record_metadata_for_reloading"):  # a reload restores the recorded weight loaders
        build.loader.record_metadata_for_reloading(model)
    return model


def _unpadded(padding: Padding, configs: Iterable[Any]) -> AbstractContextManager[None]:
    """Give these padded text configs the checkpoint's counts for a `with` block."""
    changed = {name: old for name, old, new in zip(COUNTS, padding.before, padding.after) if old != new}
    overrides = []
    for config in configs:
        aliases = getattr(config, "attribute_map", {})  # a config may store a count under a name of its own
        overrides += [Override(config, aliases.get(name, name), old) for name, old in changed.items()]
    return overridden(overrides)


def _towers_unpadded(padding: Padding, text_config: Any) -> AbstractContextManager[Any]:
    """Build towers with the checkpoint's counts: a projector may take its width from the MLP, as NVLM's does."""
    interface = getattr(sys.modules.get(f"{MODELS}.interfaces"), "SupportsMultiModal", None)
    if not hasattr(interface, tower_marks.MARK):
        return nullcontext()
    return tower_marks.following(interface, lambda *_: _unpadded(padding, [text_config]))


def _unpad_configs_while_loading(model: Any, padding: Padding) -> None:
    """Show `load_weights` the checkpoint's counts: Mistral's reshapes a tensor by them before it is padded."""
    stock = model.load_weights
    candidates = (vars(module).get("config") for module in model.modules())
    configs = [config for config in candidates if config and Counts.of(config) == padding.after]

    @functools.wraps(stock)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        try:
            with _unpadded(padding, configs):
                return stock(*args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            if not re.search("shape|size", str(error)) and str(error):
                raise
            raise ValueError(
                f"vlm_tp_patch can't pad this model for TP={padding.tp_size}: with {padding.changes()}, a weight "
                f"does not fit ({summary_of(error)}). Use a TP size that divides these counts."
            ) from error

    model.load_weights = load_weights


def _pad_on_loading(model: nn.Module, padding: Padding) -> None:
    for name, layer in model.named_modules():
        parts, axis = PROJECTIONS.get(name.rpartition(".")[2], ("", 0))
        if parts and _has_padded_size(layer, padding, parts, axis):
            params: dict[str, Any] = dict(layer.named_parameters(recurse=False))
            for tensor, param in params.items():
                try:
                    feature_axis = padding.groups.feature_axis(tensor, axis)
                except KeyError:
                    raise ValueError(f"vlm_tp_patch can't pad {name}.{tensor} for TP={padding.tp_size}") from None
                if feature_axis:
                    set_weight_loader(param, _padding_loader(param.weight_loader, padding, tensor, parts, axis))


def _has_padded_size(layer: Any, padding: Padding, parts: str, axis: int) -> bool:
    """Return whether a vLLM linear layer has the padded size, over all ranks and before vLLM repeats KV heads."""
    if hasattr(layer, "total_num_kv_heads"):
        lengths = [heads * layer.head_size for heads in (layer.total_num_heads, layer.total_num_kv_heads)]
        return lengths == [padding.length(padding.after, part) for part in "qk"]
    return bool(getattr(layer, ("output_size", "input_size")[axis], None) == padding.length(padding.after, parts))


def _padding_loader(
    load: Callable[..., Any], padding: Padding, tensor: str, parts: str, axis: int
) -> Callable[..., Any]:
    """Wrap the weight loader `load` so that it gets the checkpoint's tensor padded.

    A tower's layer may have the same name and size by chance. Its weights already fit, and pass unchanged.
    """

    @functools.wraps(load)
    def load_padded(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        stored_parts = _parts_in_shard(parts, *args, *kwargs.values())  # the shard id, by position or by any name
        return load(param, padding.pad_stored(tensor, loaded_weight, stored_parts, axis), *args, **kwargs)

    return load_padded


def _parts_in_shard(layer_parts: str, shard_id: str | int | tuple[int, ...] | None = None) -> str:
    """Return which of a fused layer's parts a stored tensor holds, from the shard id that vLLM gives its loader."""
    if shard_id is None:  # the checkpoint has them fused too
        return layer_parts
    if isinstance(shard_id, str):  # "q", "k" or "v"
        return shard_id
    return "m" * len(pytree.leaves(shard_id))  # the indices of the gate and up projections that it holds
