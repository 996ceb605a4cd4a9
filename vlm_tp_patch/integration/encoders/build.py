"""Plans the split of timm and Transformers towers while vLLM builds its model, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn

from ...distributed.sync import run_at_startup
from ...encoder.options import Options
from ...encoder.tower_plan import PlannedTowers, SplitError, plan_towers
from ...patching.patch import FAILED
from ...patching.registry import registry
from ..compat.config_view import VllmConfigView
from ..compat.flash_attn import packed_attention
from ..compat.layers import has_parallel_layers, is_skipped
from ..compat.vllm_group import VllmGroup


def steps_aside(patch: str, config: VllmConfigView, obstacle: Callable[[], str | None] = lambda: None) -> bool:
    """Return whether the engine's options or `obstacle()` speak against a split, on any rank."""
    group = VllmGroup(config)
    _, reasons = run_at_startup(
        group, lambda: config.obstacle or obstacle(), lambda reason: reason, f"{patch}'s decision"
    )
    for rank, reason in enumerate(reasons):
        if reason:
            _step_aside(patch, config, reason if all(reasons) else f"on rank {rank}, {reason}")
            return True
    return False


def _step_aside(patch: str, config: VllmConfigView, reason: str) -> None:
    config.withdraw_data_mode()
    registry.note(patch, f"{patch} leaves the vision tower as stock builds it: {reason}")


def plan(
    patch: str, config: VllmConfigView, towers: Mapping[str, nn.Module], graphed_items: int, mode: str = ""
) -> PlannedTowers | None:
    """Plan all `towers`, by vLLM's names for them. None, which all ranks get alike, leaves them to stock."""
    for name, tower in towers.items():
        if is_skipped(tower):
            registry.note(patch, f"{name} is not split, because vLLM does not run it here")
        elif has_parallel_layers(tower):
            _step_aside(patch, config, f"vLLM has already sharded layers of {name}")
            return None
    options = Options(
        patch,
        mode or config.mode,
        device=torch.empty(0).device,  # vLLM builds a model with its device as the default
        graphed_items=graphed_items if config.allows_graphs else 0,
        kernel=packed_attention,
        on_error=lambda error: registry.fail(patch, error),
    )
    try:
        return plan_towers({name: t for name, t in towers.items() if not is_skipped(t)}, VllmGroup(config), options)
    except SplitError as error:
        config.withdraw_data_mode()
        registry.give_up(patch, FAILED, str(error))
        return None
