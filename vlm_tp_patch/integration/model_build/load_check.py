"""Keeps the ranks in step while a model is built: a patch that fails on one rank is rolled back on all."""

from __future__ import annotations

from datetime import timedelta
from functools import partial
from types import ModuleType

import torch.distributed as dist
from torch import nn

from ...distributed.group import Group
from ...distributed.sync import run_at_startup
from ...patching.edits import Edits
from ...patching.modules import NEWEST_TESTED, is_untested, version
from ...patching.patch import FAILED, UNSUPPORTED
from ...patching.registry import registry
from ...telemetry import events
from ...telemetry.log import log
from ...telemetry.records import summary_of
from ..compat.config_view import VllmConfigView
from ..compat.vllm_group import VllmGroup
from ..encoders import data_flag
from . import rebuild, summary
from .stages import ModelBuild, Proceed, add_stage

DRAFT_TIMEOUT = timedelta(minutes=15)  # a draft is built after the target's weights are read, at each rank's own pace
UNTESTED = "vLLM %s is untested: the newest tested release is %d.%d. Run `vlm-tp-patch verify` before you rely on it"


def apply(loader: ModuleType, edits: Edits) -> None:
    add_stage(loader, edits, partial(_build_on_all_ranks, edits))


def _build_on_all_ranks(edits: Edits, build: ModelBuild, proceed: Proceed) -> nn.Module:
    """Build the model, as stock if an optional patch fails on any rank, and log what the patches do for it."""
    try:
        config = build.config
        is_submodel = VllmConfigView().vllm_config is not None  # a model builds its language model by this function
        group = VllmGroup(config) if dist.is_initialized() else Group()
        is_first_rank = not (dist.is_initialized() and dist.get_rank())
    except Exception as error:
        edits.fail(error)
        with rebuild.as_stock():
            return proceed()

    def construct() -> nn.Module:
        model_class, broken = run_at_startup(group, lambda: build.model_class, _broken_patches, "finding the model")
        _roll_back_on_all_ranks(broken)
        data_flag.check_data_mode(config, model_class, rebuild.is_stock())
        with config.loading():
            return proceed()

    def construct_with_notes() -> tuple[nn.Module, dict[str, list[str]]]:
        # A rank that fails anywhere inside reports it here, to peers that may be waiting in any inner exchange.
        with registry.notes.listening() as notes:
            return run_at_startup(group, construct, what="building the model")[0], notes

    if is_submodel:
        return construct_with_notes()[0]
    if is_first_rank and is_untested():
        log().warning(UNTESTED, version("vllm"), *NEWEST_TESTED)
    if config.get("speculative_config"):
        group.barrier(DRAFT_TIMEOUT)
    model, notes = rebuild.build_or_stock(group, construct_with_notes, config.get("compilation_config"))
    try:
        if is_first_rank:
            events.publish(summary.of(model, config, group.world_size, notes))
    except Exception as error:  # no rollback: only this rank is here, and the model is built
        if registry.settings.strict:
            edits.fail(error)
        log().warning("what is done for this model can't be described: %s", summary_of(error))
    return model


def _broken_patches(_: type) -> dict[str, tuple[str, str]]:
    """Return the state and reason of each patch that is broken on this rank, now that the model is imported."""
    return {name: (state, reason) for name, state, reason in registry.status() if state in (FAILED, UNSUPPORTED)}


def _roll_back_on_all_ranks(broken_by_rank: list[dict[str, tuple[str, str]]]) -> None:
    for rank, broken in enumerate(broken_by_rank):
        for name, (state, reason) in broken.items():
            if registry.state(name) not in (FAILED, UNSUPPORTED):
                registry.give_up(name, state, f"on rank {rank}: {reason}")
    registry.enforce()
