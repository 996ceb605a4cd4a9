"""`parallelize()`: the same split under plain torch.distributed."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from ..hooks.registry import registry
from ..settings import MODES
from .analysis import discover
from .ranks.group import Ranks, TorchRanks
from .tower import Tower, tower_of


def parallelize(model: nn.Module, group: Any, mode: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize() takes a torch.nn.Module, not {type(model).__name__}")
    if mode not in MODES:
        raise ValueError(f"mode={mode!r} is not valid. Use one of: {', '.join(MODES)}")
    if not registry.settings.enabled:
        return model
    if any(map(tower_of, model.modules())):
        raise ValueError(f"this {type(model).__name__} is already split")
    ranks = TorchRanks(group) if group is not None or dist.is_initialized() else Ranks()
    _check_same_weights(model, ranks)
    for name in discover.towers(model) or [""]:
        registry.note("parallelize", Tower(model.get_submodule(name), ranks, mode, name=name).describe())
    return model


def _check_same_weights(model: nn.Module, ranks: Ranks) -> None:
    """By a sample of each tensor. Ranks that made random weights without a common seed would mix them."""
    mine = {
        name: repr(p.flatten()[:: p.numel() // 4 + 1].tolist()) for name, p in model.named_parameters() if not p.is_meta
    }
    everyone = ranks.exchange(mine)
    for rank, theirs in enumerate(everyone):
        for name in {**everyone[0], **theirs}:
            if theirs.get(name) != everyone[0].get(name):
                raise ValueError(f"ranks 0 and {rank} differ in {name}: load the same weights on every rank")
