"""Splitting a tower while vLLM builds its model, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ...encoder.tower import GRAPHED_ITEMS, SplitError, Tower
from ...hooks.patch import FAILED
from ...hooks.registry import registry
from ..compat.communicator import Forbidden, VllmRanks
from ..compat.layers import has_parallel_layers, is_skipped
from ..compat.options import Engine


def step_aside(patch: str, engine: Engine, reason: str) -> None:
    engine.withdraw_data_mode()
    registry.note(patch, f"{patch} leaves the vision tower as stock builds it: {reason}")


def split(
    patch: str, engine: Engine, model: nn.Module, name: str, graphed_items: int = GRAPHED_ITEMS, mode: str = ""
) -> Tower | None:
    """Split `model`, which vLLM knows as `name`. None if it stays whole, on all ranks alike."""
    if is_skipped(model):
        registry.note(patch, f"{name} is not split, because vLLM does not run it here")
        return None
    if has_parallel_layers(model):
        step_aside(patch, engine, f"vLLM has already sharded layers of {name}")
        return None
    try:
        tower = Tower(
            model,
            VllmRanks(),
            mode or ("data" if engine.asks_for_data else registry.settings.mode),
            name=name,
            device=torch.empty(0).device,  # vLLM builds a model with its device as the default
            graphed_items=graphed_items if engine.allows_graphs else 0,
        )
    except SplitError as error:
        registry.give_up(patch, FAILED, str(error))
        return None
    registry.note(patch, tower.describe())
    return tower


def share(tower: Tower, costs: Sequence[int], encode: Callable[[list[int]], Any]) -> list[torch.Tensor]:
    """`Tower.share` for an `encode` that runs vLLM's code, which may turn out to need all the ranks."""

    def guarded(items: list[int]) -> Any:
        if not tower.busy or not isinstance(tower.ranks, VllmRanks):
            return encode(items)
        try:
            with tower.ranks.alone():
                return encode(items)
        except Forbidden:
            return []  # too few outputs, so all ranks fall back to encoding together

    return tower.share(costs, guarded)
