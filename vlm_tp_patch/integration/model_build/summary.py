"""Summarizes what the shim does for a model that vLLM has just built."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from ...encoder.tower import tower_of
from ...patching.modules import target_of
from ...patching.patch import APPLIED, Patch
from ...patching.registry import registry
from ...telemetry.records import ModelBuilt
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup
from ..compat.layers import is_skipped
from ..encoders import fast_kernels
from ..encoders.data_flag import OWN_TOWERS
from ..encoders.native.encoder import native_encoder_of
from ..frontend import thread_count
from ..padding import decide
from ..padding.plan import padding_of

VOCABULARY = "vocab-padding"  # it leaves a note exactly when it acts


def of(model: nn.Module, config: VllmConfigView, world_size: int, notes: Mapping[str, list[str]]) -> ModelBuilt:
    """Describe what each patch does for `model`. `notes` are those that patches left while it was built."""
    actions: dict[str, list[str]] = {}
    if type(model).__module__.startswith(__name__.partition(".")[0]):
        actions["transformers-vlm"] = ["adds images to the Transformers backend"]
    for tower in filter(None, map(tower_of, model.modules())):
        verb = "splits" if tower.plan.ranks > 1 else "speeds up"
        actions.setdefault(tower.plan.owner, []).append(f"{verb} {tower.plan.name} ({tower.plan.mode} mode)")
    if padding := padding_of(model):
        actions[decide.PATCH] = [f"pads the language model ({padding.changes})"]
    if VOCABULARY in notes:
        actions[VOCABULARY] = notes[VOCABULARY]
    if encoder := native_encoder_of(model):
        when = "(data mode)" if not encoder.on_replica else "where that is faster"
        actions[OWN_TOWERS] = [f"runs {', '.join(plan.name for plan in encoder.plans)} data-parallel {when}"]
    if fast_kernels.fast_kernels_of(model):
        actions[fast_kernels.PATCH] = ["gives the encoder faster kernels on a GPU"]
    for patch in _patches_of(model, "model_fixes"):
        if registry.state(patch.name) == APPLIED:
            actions[patch.name] = [patch.remedy]
    if _is_multimodal(model) and thread_count.is_switched_on():
        actions[thread_count.PATCH] = ["preprocesses images on the GPU or on spare cores, where it can"]

    remarks = [text for name, texts in notes.items() if name not in actions for text in texts]
    return ModelBuilt(
        type(model).__name__,
        world_size,
        {name: " and ".join(texts) for name, texts in actions.items()},
        ""
        if encoder or any(map(tower_of, model.modules()))
        else "; ".join(remarks) or _why_no_split(model, config, world_size),
    )


def _patches_of(model: nn.Module, folder: str) -> list[Patch]:
    """Return the patches in `folder` whose target defines the model's class or one of its bases."""
    modules = {cls.__module__ for cls in type(model).__mro__}
    return [patch for patch in registry.patches.values() if f".{folder}." in patch.fix and target_of(patch) in modules]


def _is_multimodal(model: nn.Module) -> bool:
    return bool(lookup(model, "supports_multimodal", "supports_vision"))


def _why_no_split(model: nn.Module, config: VllmConfigView, world_size: int) -> str:
    if not _is_multimodal(model):
        return "the model takes no images"
    if patches := _patches_of(model, "encoders"):
        name, state = patches[0].name, registry.state(patches[0].name)
        return f"the patch {name} is {state}" if state != APPLIED else f"{name} has nothing to split here"
    towers = [lookup(model, name) for name in getattr(model, "_tower_model_names", ())]
    if towers and all(map(is_skipped, towers)):
        return "vLLM does not run this model's tower here"
    if (state := registry.state(OWN_TOWERS)) != APPLIED:
        return f"vLLM implements this model's tower itself, and the patch {OWN_TOWERS} is {state}"
    if config.asked_mode != "auto":
        return f"vLLM implements this model's tower itself, and runs it in its own {config.asked_mode} mode"
    return "there is one rank" if world_size == 1 else "vLLM names no part of this model as its tower"
