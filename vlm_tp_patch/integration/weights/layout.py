"""Tells whether a model's vision weights are laid out as stock's, and whether given tensors fit them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ...encoder.inspect import discover
from ...encoder.strategies.tensor_parallel.linear import ColumnLinear
from ...patching.edits import Edits
from ...telemetry.counters import tally
from ..compat.introspection import lookup
from ..compat.layers import has_parallel_layers, holds_quantized, is_timm_model

# A reader without the shim can show the user nothing but this name.
MARK = "vision_layout_changed_by_vlm_tp_patch__export_with_VLM_TP_PATCH_set_to_0"

Shapes = Mapping[str, Sequence[int]]


class LayoutError(ValueError):
    """Weights in one layout would have been read as another."""


class _Mark(nn.Module):
    """A marker tensor that stock has no place for, so that stock refuses a copy of all tensors by name."""

    def __init__(self, towers: Sequence[str]) -> None:
        super().__init__()
        self.towers = towers
        self.register_buffer("mark", torch.zeros(1, dtype=torch.uint8), persistent=False)


def mark(model: nn.Module, *towers: str) -> None:
    """Record that stock would have built the vision side of this vLLM model with other names or shapes.

    `towers` names those that are neither timm's nor Hugging Face's.
    """
    model.add_module(MARK, _Mark(towers).train(model.training))


def is_changed(model: Any) -> bool:
    return any(isinstance(module, (_Mark, ColumnLinear)) for module in model.modules())


def checking(edits: Edits, check: Callable[..., None]) -> Callable[..., Any]:
    """Return a wrapper that first calls `check`, which may raise LayoutError, with the same arguments."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with guarding(edits):
            check(*args, **kwargs)
        return original(*args, **kwargs)

    return wrapper


def guarding(edits: Edits) -> AbstractContextManager[None]:
    """Enclose a layout check. If the check itself fails, the call goes on only if no tower is split here."""
    return nullcontext() if tally.has_towers else edits.fall_back_on_error(LayoutError)


def vision_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the name prefixes of all tensors whose layout the shim may change, whether or not it has here."""
    names = [name for name, module in model.named_modules() if is_timm_model(module)]
    for parent, child in model.named_children():
        names += child.towers if isinstance(child, _Mark) else ()
        if hasattr(type(child), "config_class"):  # a Hugging Face model
            for tower in discover.towers(child):
                names += [f"{parent}.{name}" for name in (tower, *discover.projectors(child, tower))]
    return tuple(f"{name}." for name in names)


def first_mismatch(model: nn.Module, stored: Shapes) -> str | None:
    """Describe the first vision weight of a newly built model that one rank's stored tensors don't fit, if any."""
    prefixes = vision_prefixes(model)
    for name, param in model.named_parameters():
        if not name.startswith(prefixes):
            continue
        layer = model.get_submodule(name.rpartition(".")[0])
        shape = tuple(stored[name]) if name in stored else None
        if holds_quantized(layer):
            # Its tensors are stored repacked, so only a full matrix in place of a shard can be detected.
            wrong = has_parallel_layers(layer) and shape == (lookup(layer, "output_size"), lookup(layer, "input_size"))
        else:
            wrong = shape not in (tuple(param.shape), (0,))  # on a CPU vLLM empties a weight that it has packed
        if wrong:
            return describe_mismatch(name, shape, param.shape)
    return None


def describe_mismatch(name: str, given: Sequence[int] | None, needed: Sequence[int]) -> str:
    if given is None:
        return f"{name} is missing"
    return f"{name} has shape {tuple(given)}, but this rank holds {tuple(needed)}"
