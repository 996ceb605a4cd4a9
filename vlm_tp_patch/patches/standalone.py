"""`parallelize()`: the same split under plain torch.distributed."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from ..hooks.registry import registry
from ..hooks.settings import MODES
from ..parallel import discover
from ..parallel.ranks import Ranks, TorchRanks
from ..parallel.tower import Tower, tower_of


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
    for name in discover.towers(model) or [""]:
        registry.note("parallelize", Tower(model.get_submodule(name), ranks, mode, name=name).describe())
    return model
