"""`parallelize()`: splits a tower under plain torch.distributed, without vLLM."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...distributed.group import Group, TorchGroup
from ...distributed.sync import first_difference, run_at_startup
from ...settings import MODES
from ..inspect import discover
from ..options import Options
from ..tower import tower_of
from ..tower_plan import plan_towers
from .tower import StandaloneTower


def check_arguments(model: Any, mode: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize() takes a torch.nn.Module, not {type(model).__name__}")
    if mode not in MODES:
        raise ValueError(f"mode={mode!r} is not valid. Use one of: {', '.join(MODES)}")


def parallelize(model: nn.Module, process_group: Any, mode: str) -> nn.Module:
    group = TorchGroup(process_group) if process_group is not None or dist.is_initialized() else Group()
    gpus = [p.device for p in model.parameters() if p.is_cuda] if isinstance(model, nn.Module) else []

    def find_towers() -> dict[str, nn.Module]:
        check_arguments(model, mode)
        if any(map(tower_of, model.modules())):
            raise ValueError(f"this {type(model).__name__} is already split")
        return {path: model.get_submodule(path) for path in discover.towers(model) or [""]}

    with torch.cuda.device(gpus[0]) if gpus else nullcontext():  # NCCL alone carries messages on the current GPU
        towers, facts = run_at_startup(group, find_towers, lambda found: _facts(model, found), "parallelize()")
        difference = first_difference(facts)
        if difference:
            rank, name = difference
            raise ValueError(f"ranks 0 and {rank} differ in {name}: load the same weights on every rank")
        plan_towers(towers, group, Options("parallelize", mode, in_engine=False), StandaloneTower).apply()
    return model


def _facts(model: nn.Module, towers: dict[str, nn.Module]) -> dict[str, str]:
    """Return a sample of each tensor. Ranks that made random weights without a common seed would mix them."""
    tensors = {name: x for name, x in (*model.named_parameters(), *model.named_buffers()) if not x.is_meta}
    samples = {name: repr(x.flatten()[:: x.numel() // 4 + 1].tolist()) for name, x in tensors.items()}
    return {**samples, "their towers": repr(list(towers))}
