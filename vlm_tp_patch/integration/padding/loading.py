"""Pads the checkpoint's tensors on their way to a padded model's weight loaders."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ...encoder import pytree
from ...encoder.overrides import overridden
from ...telemetry.records import any_block, summary_of
from ..compat.introspection import lookup
from ..compat.loading import set_weight_loader
from . import counts
from .layout import TensorPadding
from .plan import Plan


def pad_on_loading(model: Any, plan: Plan, text_config: Any) -> None:
    """Wrap the loader of each padded parameter. `text_config` is the checkpoint's. Raises Unsupported."""
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    waiting = set(plan.layout)
    for name, padding in plan.layout.items():
        path, _, tensor = name.rpartition(".")
        layer = model.get_submodule(path)
        param = getattr(layer, tensor, None)
        if param is None:  # a kernel may need it only on one rank alone
            continue
        if not hasattr(param, "weight_loader") and param.shape != padding.shape:
            raise Unsupported(f"the model cuts {any_block(name)} into shards by itself")
        load = getattr(param, "weight_loader", default_weight_loader)
        pad = functools.partial(_group_indices, layer, padding) if tensor.endswith("g_idx") else padding.pad
        set_weight_loader(
            param, _padding_loader(load, pad, len(padding.sections), functools.partial(waiting.discard, name))
        )
    _wrap_load_weights(model, plan, text_config, waiting)


def _padding_loader(
    load: Callable[..., Any], pad: Callable[..., torch.Tensor], sections: int, on_call: Callable[[], None]
) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_padded(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        on_call()
        parts = _parts_in_shard(*args, *kwargs.values()) if sections > 1 else None  # by position or by any name
        return load(param, pad(loaded_weight, parts), *args, **kwargs)

    return load_padded


def _parts_in_shard(shard_id: str | int | tuple[int, ...] | None = None) -> list[int] | None:
    """Return which of a fused layer's sections a stored tensor holds. None if the checkpoint has them fused too."""
    if shard_id is None:
        return None
    return ["qkv".index(part) if isinstance(part, str) else part for part in pytree.leaves(shard_id)]


def _group_indices(layer: nn.Module, padding: TensorPadding, stored: torch.Tensor, _: Any) -> torch.Tensor:
    """Return GPTQ's `g_idx` for the padded inputs. Kernels sort by it, and take every group for a whole one."""
    group, length = lookup(layer, "quant_method.quant_config.group_size"), padding.sections[0].after
    return torch.arange(length, dtype=stored.dtype, device=stored.device) // (group if group > 0 else length)


def _wrap_load_weights(model: Any, plan: Plan, text_config: Any, waiting: set[str]) -> None:
    """Show `load_weights` the checkpoint's counts, by which Mistral's reshapes a tensor, and check its result."""
    stock = model.load_weights
    configs = {id(config): config for m in model.modules() if hasattr(config := vars(m).get("config"), "to_dict")}
    unpadded = [each for config in configs.values() for each in counts.restoring(config, text_config, plan.changes)]

    @functools.wraps(stock)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        try:
            with overridden(unpadded):
                loaded = stock(*args, **kwargs)
            if bypassed := waiting.intersection(loaded or ()):
                raise Unsupported(f"the model loads {any_block(min(bypassed))} past its weight loader")
            waiting.clear()  # a reload may put the loaders' calls off
            return loaded
        except (AssertionError, RuntimeError, Unsupported) as error:
            if not isinstance(error, Unsupported) and not re.search("shape|size", str(error)) and str(error):
                raise
            raise ValueError(
                f"vlm_tp_patch can't pad this model for TP={plan.cost.ranks}: with {plan.cost.changes}, a weight "
                f"does not fit ({summary_of(error)}). Use a TP size that divides these counts."
            ) from error

    model.load_weights = load_weights
