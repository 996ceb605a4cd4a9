"""The towers that vLLM implements itself: a whole tower on each rank encodes that rank's share of a step's items.

A rank keeps it in data mode, and in any mode if it can't be built for this TP size. By default a rank keeps stock's
shard, and borrows the rest for the calls that gain.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from ....distributed.sync import Unsupported, run_at_startup
from ....patching.edits import Edits
from ....patching.modules import MODELS, source_path
from ....patching.patch import UNSUPPORTED, Absent
from ....patching.registry import registry
from ...compat import encoder_runner, unmarked
from ...compat.config_view import VllmConfigView
from ...compat.layers import has_parallel_layers, is_skipped
from ...compat.marks import MARK
from ...compat.vllm_group import VllmGroup
from ...model_build.stages import ModelBuild, add_stage
from ...weights import layout
from ...worker import memory
from .. import data_flag
from ..data_flag import OWN_TOWERS as PATCH
from . import sharing, twin
from .choosing import ChoosingSharer, Whole
from .whole import SPLIT_BY_ANOTHER_PATCH, Builder

Twins = dict[nn.Module, nn.Module]  # a tower -> the same, built for one rank
_is_building: ContextVar[bool] = ContextVar("a model may build its parts by the same function", default=False)


def apply(loader: ModuleType, edits: Edits) -> None:
    has_marks = source_path(encoder_runner.ON_GPU) is not None  # they came with the encoder runner
    if not has_marks and source_path(encoder_runner.EARLIER_RUNNER) is None:
        raise Absent("this vLLM has no V1 engine, so its own towers run as stock")

    def stage(build: ModelBuild, proceed: Callable[[], nn.Module]) -> nn.Module:
        engine = build.config
        if engine.multimodal is None or engine.get("parallel_config.tensor_parallel_size") == 1 or _is_building.get():
            return proceed()
        is_asked = data_flag.asks_for_own_towers(engine) and not data_flag.tower_patch(build.model_class.__name__)
        interface = getattr(import_module(f"{MODELS}.interfaces"), "SupportsMultiModal", None)
        if has_marks and not hasattr(interface, MARK):
            registry.give_up(PATCH, UNSUPPORTED, f"SupportsMultiModal has no {MARK}")
            return proceed()
        token = _is_building.set(True)
        try:
            if not has_marks:
                return _build_unmarked(proceed, engine, edits)
            return _build(proceed, interface, engine, is_asked, edits)
        finally:
            _is_building.reset(token)

    add_stage(loader, edits, stage, optional=True)


def _build(
    construct: Callable[[], nn.Module], interface: Any, engine: VllmConfigView, is_asked: bool, edits: Edits
) -> Any:
    group = VllmGroup(engine)
    _, obstacles = run_at_startup(
        group, lambda: engine.obstacle or _obstacle_to_sharing(engine), lambda own: own, f"{PATCH}'s decision"
    )
    obstacle = next(filter(None, obstacles), "")
    builder = Builder(interface, engine.get("compilation_config.static_forward_context"), is_asked and not obstacle)
    model, of_each_rank = run_at_startup(group, lambda: builder.build(construct), lambda _: list(builder.towers), PATCH)
    if any(own != of_each_rank[0] for own in of_each_rank):
        raise RuntimeError(f"the ranks differ in the towers that they have built whole: {of_each_rank}")

    for error in dict.fromkeys(builder.errors.values()):
        names = " and ".join(name for name, own in builder.errors.items() if own == error)
        registry.note(PATCH, f"every rank holds all of {names}, because stock's way raised {error}")
    if builder.towers and obstacle:
        registry.note(PATCH, f"{PATCH} shares no items: {obstacle}")
    elif is_asked and not builder.towers and (reason := obstacle or builder.objection):
        registry.note(PATCH, f"{PATCH} leaves the towers as stock builds them: {reason}")
    if relaid := [name for name, t in builder.towers.items() if name not in builder.errors and has_parallel_layers(t)]:
        layout.mark(model, *relaid)
    if builder.towers and not obstacle:
        sharing.begin(model, sharing.Sharer.of_whole(group, builder.towers), edits)
    if not builder.towers and engine.asked_mode == "auto" and not is_asked and not _is_anothers(model):
        marked = builder.marked
        _let_choose(model, marked, lambda: twin.build(construct, interface, model, marked, engine), engine, edits)
    return model


def _build_unmarked(construct: Callable[[], nn.Module], engine: VllmConfigView, edits: Edits) -> nn.Module:
    """A tower is known only once it is built, so none can be built whole, and data mode borrows too.

    Some of these models learn their image token in the encoder call. An idle rank does not miss it, because every rank
    runs a modality's first call.
    """
    model = construct()
    if engine.asked_mode != "weights" and not _is_anothers(model):
        towers = unmarked.towers(model, engine)
        _let_choose(model, towers, lambda: twin.build_unmarked(construct, model, towers, engine), engine, edits)
    return model


def _is_anothers(model: nn.Module) -> bool:
    return bool(data_flag.tower_patch(type(model).__name__)) or type(model).__name__ in SPLIT_BY_ANOTHER_PATCH


def _let_choose(
    model: nn.Module, marked: list[nn.Module], build_twins: Callable[[], Twins], engine: VllmConfigView, edits: Edits
) -> None:
    group = VllmGroup(engine)
    names = {tower: name for name, tower in model.named_modules() if tower in marked and not is_skipped(tower)}

    def compare() -> dict[str, Whole] | str:
        """Or why not."""
        if obstacle := engine.kernel_obstacle or _obstacle_to_sharing(engine):
            return obstacle
        if any(map(engine.has_state, names)):
            return "a tower has a KV cache or experts"
        try:
            twins = build_twins() if any(map(has_parallel_layers, names)) else {}
            if any(has_parallel_layers(tower) and tower not in twins for tower in names):
                return "a tower can't be built again without the language model"
            return {name: Whole(t, *twin.compare(t, twins.get(t, t), group.world_size)) for t, name in names.items()}
        except Unsupported as reason:
            return str(reason)

    if not names:
        return
    wholes, reasons = run_at_startup(
        group, compare, lambda own: own if isinstance(own, str) else "", f"{PATCH}'s towers"
    )
    if isinstance(wholes, str) or any(reasons):
        registry.note(PATCH, f"{PATCH} shares no items: {next(filter(None, reasons))}")
        return
    sharer = ChoosingSharer(group, wholes)
    sharing.begin(model, sharer, edits)
    memory.claim(edits, model, sharer.take_room, memory.AT_TIMES)


def _obstacle_to_sharing(engine: VllmConfigView) -> str | None:
    if engine.get("lora_config"):
        return "it has not been tried with LoRA"
    return encoder_runner.obstacle()
