"""Checks a reload with `is_checkpoint_format=False`, which copies one rank's tensors straight into its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from inspect import signature
from types import ModuleType
from typing import Any

import torch

from ...patching.edits import Edits, need
from ...patching.patch import Absent
from . import layout

Weight = tuple[str, torch.Tensor]


def apply(module: ModuleType, edits: Edits) -> None:
    runner = getattr(module, "GPUModelRunner", None)
    owner, name = (runner, "reload_weights") if runner else (module, "reload_weights_from_iterator")
    if runner and not (hasattr(runner, name) and "weights_iterator" in signature(need(runner, name)).parameters):
        raise Absent("this vLLM reloads only from checkpoints")
    reload_signature = signature(need(owner, name))

    def reload(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with layout.guarding(edits):
            call = reload_signature.bind(*args, **kwargs)
            given = call.arguments
            if not given.get("is_checkpoint_format", True) and given.get("weights_iterator") is not None:
                model = given["self"].get_model() if runner else given["model"]
                if layout.is_changed(model):
                    given["weights_iterator"] = _checked(model, given["weights_iterator"])
                    args, kwargs = call.args, call.kwargs
        return original(*args, **kwargs)

    edits.wrap(owner, name, reload)


def _checked(model: torch.nn.Module, weights: Iterable[Weight]) -> Iterable[Weight]:
    """Check the shapes: a list's before anything is written, a stream's as it goes, since it may reuse its buffer."""
    prefixes, params = layout.vision_prefixes(model), dict(model.named_parameters(remove_duplicate=False))
    at_once = isinstance(weights, Sequence)

    def check(weight: Weight) -> Weight:
        name, tensor = weight
        if not name.startswith(prefixes) or (name in params and params[name].shape == tensor.shape):
            return weight
        problem = f"there is no {name}"
        if name in params:
            problem = layout.describe_mismatch(name, tensor.shape, params[name].shape)
        written = "No weight has changed." if at_once else "The weights before it were written: reload all of them."
        raise layout.LayoutError(
            f"vlm_tp_patch has split this model's vision tower, so tensors in stock's layout don't fit: {problem}. "
            f"Send full tensors with is_checkpoint_format=True, or start the engine with VLM_TP_PATCH=0. {written}"
        )

    return list(map(check, weights)) if at_once else map(check, weights)
