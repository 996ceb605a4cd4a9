"""The patch `own-towers`: data parallelism for the towers that vLLM implements natively, such as Qwen-VL's.

By default a rank keeps stock's shard, and a replica beside it serves the calls that gain. In data mode, and in any mode
if stock can't shard a tower for this TP size, the tower itself is built in full on every rank.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from ....context import scoped
from ....distributed.sync import Unsupported, run_at_startup
from ....encoder.overrides import Override, apply_overrides
from ....encoder.replica import NativeTower, SingleRankForward
from ....patching.edits import Edits
from ....patching.modules import MODELS
from ....patching.patch import UNSUPPORTED, Absent
from ....patching.registry import registry
from ....telemetry import events
from ...compat import encoder_runner
from ...compat.config_view import VllmConfigView
from ...compat.layers import has_parallel_layers, is_skipped
from ...compat.tower_marks import MARK
from ...compat.vllm_group import VllmGroup
from ...model_build.stages import ModelBuild, add_stage
from ...weights import layout
from ...worker import memory
from .. import data_flag
from ..data_flag import OWN_TOWERS as PATCH
from . import tp1_diff
from .encoder import ATTRIBUTE, NativeEncoder, native_encoder_of
from .full_build import SPLIT_BY_ANOTHER_PATCH, Built, FullTowerBuilder

Construct = Callable[[], nn.Module]
_is_building: ContextVar[bool] = ContextVar("a model may build its parts by the same function", default=False)


def apply(loader: ModuleType, edits: Edits) -> None:
    if not encoder_runner.exists():
        raise Absent("this vLLM has no encoder runner, so its native towers run as stock")
    add_stage(loader, edits, partial(_stage, edits), optional=True)


def _stage(edits: Edits, build: ModelBuild, construct: Construct) -> nn.Module:
    config = build.config
    if config.multimodal is None or config.get("parallel_config.tensor_parallel_size") == 1 or _is_building.get():
        return construct()
    interface = getattr(import_module(f"{MODELS}.interfaces"), "SupportsMultiModal", None)
    if not hasattr(interface, MARK):
        registry.give_up(PATCH, UNSUPPORTED, f"SupportsMultiModal has no {MARK}")
        return construct()
    wants_data_mode = data_flag.asks_for_own_towers(config) and not data_flag.tower_patch(build.model_class.__name__)
    with scoped(_is_building, True):
        return _build(edits, config, interface, construct, wants_data_mode, _obstacle(config, build.model_class))


def _obstacle(config: VllmConfigView, model_class: type) -> str | None:
    """Return why no call of this model can be data-parallel, however its towers are built."""
    if config.get("lora_config") and not hasattr(model_class, "get_mm_mapping"):
        return "vLLM can't tell this model's towers from its language model, so LoRA may change them"
    return config.kernel_obstacle or encoder_runner.obstacle()


def _build(
    edits: Edits,
    config: VllmConfigView,
    interface: Any,
    construct: Construct,
    data_mode: bool,
    local_obstacle: str | None,
) -> nn.Module:
    group = VllmGroup(config)
    _, obstacles = run_at_startup(
        group, lambda: config.obstacle or local_obstacle, lambda reason: reason, f"{PATCH}'s decision"
    )
    obstacle = next(filter(None, obstacles), "")
    builder = FullTowerBuilder(interface, config.get("compilation_config"), data_mode and not obstacle)
    built, names = run_at_startup(group, lambda: builder.build(construct), lambda built: list(built.replicated), PATCH)
    if any(peer != names[0] for peer in names):
        raise RuntimeError(f"the ranks differ in the towers that they have replicated: {names}")

    if built.replicated:
        _use_replicated_towers(edits, group, built, obstacle)
    elif data_mode:
        if reason := obstacle or built.objection:
            registry.note(PATCH, f"{PATCH} leaves the towers as stock builds them: {reason}")
    elif config.asked_mode == "auto" and not _is_split_by_another_patch(built.model):
        find_shards = partial(_find_shards, config, interface, construct, built, local_obstacle)
        _add_a_replica(edits, group, built.model, find_shards)
    return built.model


def _use_replicated_towers(edits: Edits, group: VllmGroup, built: Built, obstacle: str) -> None:
    model, towers = built.model, built.replicated
    apply_overrides(Override(tower, "forward", SingleRankForward(group, tower.forward)) for tower in towers.values())
    for error in dict.fromkeys(built.errors.values()):
        names = " and ".join(name for name, raised in built.errors.items() if raised == error)
        registry.note(PATCH, f"every rank holds all of {names}, because stock's way raised {error}")
    if changed := [name for name, tower in towers.items() if name not in built.errors and has_parallel_layers(tower)]:
        layout.mark(model, *changed)
    if obstacle:
        return registry.note(PATCH, f"{PATCH} runs nothing data-parallel: {obstacle}")
    _attach(edits, NativeEncoder(model, group, {name: NativeTower(t) for name, t in towers.items()}, is_sharded=False))


def _add_a_replica(
    edits: Edits, group: VllmGroup, model: nn.Module, find_shards: Callable[[], dict[str, NativeTower]]
) -> None:
    try:
        towers, _ = run_at_startup(group, find_shards, what=f"{PATCH}'s towers")
    except Unsupported as reason:
        return registry.note(PATCH, f"{PATCH} runs nothing data-parallel: {reason}")
    if towers:
        encoder = NativeEncoder(model, group, towers, is_sharded=True)
        _attach(edits, encoder)
        memory.reserve(model, memory.Reservation(edits, encoder.reserve, on_sleep=encoder.release))


def _find_shards(
    config: VllmConfigView, interface: Any, construct: Construct, built: Built, obstacle: str | None
) -> dict[str, NativeTower]:
    """Return how each tower that runs on this rank is sharded, by name. Raises Unsupported."""
    towers = {name: m for name, m in built.model.named_modules() if m in built.marked and not is_skipped(m)}
    if not towers:
        return {}
    if obstacle:
        raise Unsupported(obstacle)
    if any(map(config.has_state, towers.values())):
        raise Unsupported("a tower has a KV cache or experts")
    sharded = list(filter(has_parallel_layers, towers.values()))
    at_tp1 = tp1_diff.build_at_tp1(construct, interface, built.model, built.marked, config) if sharded else {}
    if not all(tower in at_tp1 for tower in sharded):
        raise Unsupported("a tower can't be built again without the language model")
    world_size = config.get("parallel_config.tensor_parallel_size")
    return {name: tp1_diff.compare(tower, at_tp1.get(tower, tower), world_size) for name, tower in towers.items()}


def _is_split_by_another_patch(model: nn.Module) -> bool:
    return bool(data_flag.tower_patch(type(model).__name__)) or type(model).__name__ in SPLIT_BY_ANOTHER_PATCH


def _attach(edits: Edits, encoder: NativeEncoder) -> None:
    apply_overrides([Override(encoder.model, ATTRIBUTE, encoder)])
    for plan in encoder.plans:
        events.publish(plan)
    encoder_runner.route(edits, native_encoder_of)
