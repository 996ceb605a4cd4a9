"""Takes over timm and Transformers towers in place: each rank plans its overrides, all agree, and then they apply."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..distributed.group import Group, OutOfStep
from ..distributed.sync import PeerError, cause, first_difference, run_at_startup
from ..telemetry import events
from ..telemetry.records import TowerPlan
from .call import EntryPoint
from .fused import blocks, packed_attention, patch_embed
from .options import Options
from .overrides import Override, apply_overrides
from .strategies.sequence_parallel.block import SequenceParallelBlock, find_blocks
from .strategies.tensor_parallel import planner
from .tower import ATTRIBUTE, Tower

ENTRY_POINTS = ("forward", "forward_features", "forward_intermediates", "get_intermediate_layers")
MAX_REPLICATED = 0.1  # of a device's memory; `auto` shards the weights of a larger tower


class SplitError(RuntimeError):
    """Towers could not be split. Every rank raises it, and none has changed a tower."""


@dataclass
class PlannedTowers:
    """Towers that all ranks have agreed to split, and that are still unchanged."""

    towers: list[Tower]
    overrides: list[Override]

    def __add__(self, other: PlannedTowers) -> PlannedTowers:
        return PlannedTowers(self.towers + other.towers, self.overrides + other.overrides)

    def apply(self) -> list[Tower]:
        apply_overrides(self.overrides)
        for tower in self.towers:
            events.publish(tower.plan)
        return self.towers


def plan_towers(
    models: Mapping[str, nn.Module], group: Group, options: Options, tower_class: type[Tower] = Tower
) -> PlannedTowers:
    """Plan all `models`, by path, or raise SplitError. Every rank calls it, and later gives them the same input."""
    plans = (_plan_on_all_ranks(model, path, group, options, tower_class) for path, model in models.items())
    return sum(plans, PlannedTowers([], []))


def _plan_on_all_ranks(
    model: nn.Module, path: str, group: Group, options: Options, tower_class: type[Tower]
) -> PlannedTowers:
    name = path or type(model).__name__
    what = f"splitting {name}"

    def is_too_large() -> bool:
        device = options.device or next((param.device for param in model.parameters()), torch.device("cpu"))
        return options.mode == "auto" and _bytes(model.parameters()) > MAX_REPLICATED * device_memory(device)

    def facts(planned: PlannedTowers) -> dict[str, Any]:
        plan = planned.towers[0].plan
        return {"mode": plan.mode, "size in bytes": plan.total_bytes, "split layers": plan.sharded_layers}

    try:
        _, too_large = run_at_startup(group, is_too_large, bool, what)
        mode = options.mode if options.mode != "auto" else "weights" if any(too_large) else "data"
        planned, peers = run_at_startup(
            group, lambda: _plan(model, path, mode, group, options, tower_class), facts, what
        )
    except OutOfStep:
        raise
    except PeerError as error:
        raise SplitError(str(error)) from None
    except Exception as error:
        raise SplitError(f"{what} failed on rank {group.rank}: {cause(error)}") from error
    if difference := first_difference(peers):
        rank, fact = difference
        raise SplitError(f"{name}: rank 0 has {fact} {peers[0][fact]}, but rank {rank} has {peers[rank][fact]}")
    return planned


def _plan(
    model: nn.Module, path: str, mode: str, group: Group, options: Options, tower_class: type[Tower]
) -> PlannedTowers:
    name = path or type(model).__name__
    tower_events = events.TowerEvents(options.owner, name)
    is_tensor_parallel = mode == "weights" and group.world_size > 1
    sharding = planner.plan(model, group.world_size) if is_tensor_parallel else planner.TowerSharding({}, {})
    sharded, fused = sharding.overrides(model, path, group, tower_events), blocks.plan(model)

    shards = [override for override in sharded if isinstance(override.value, nn.Module)]
    replaced = _bytes(p for shard in shards for p in getattr(shard.owner, shard.name).parameters())
    total_bytes = _bytes(model.parameters())
    plan = TowerPlan(
        options.owner,
        name,
        mode,
        group.world_size,
        bytes_per_rank=total_bytes - replaced + _bytes(p for shard in shards for p in shard.value.parameters()),
        total_bytes=total_bytes,
        sharded_layers=tuple(planner.join(path, layer) for layer in sharding.sharded),
        replicated_layers={planner.join(path, layer): reason for layer, reason in sharding.replicated.items()},
        fused_blocks=len(fused),
    )
    tower = tower_class(model, plan, group, tower_events, options)
    attention = packed_attention.plan(model, {override.owner for override in sharded})
    inner = [*sharded, *fused, *attention, *patch_embed.plan(model)]
    if tower.has_sequence_parallelism:
        inner += _sequence_parallel_blocks(model, inner)
    tower.executor.overrides = inner
    on_root = {override.name: override.value for override in inner if override.owner is model}  # as for a projector
    entry_points = [
        Override(model, method, EntryPoint(tower.run, method, getattr(model, method), on_root.get(method)))
        for method in ENTRY_POINTS
        if hasattr(model, method)
    ]
    return PlannedTowers([tower], [*inner, *entry_points, Override(model, ATTRIBUTE, tower)])


def _sequence_parallel_blocks(model: nn.Module, planned: list[Override]) -> list[Override]:
    """Return overrides that let the blocks run on a part of the tokens, around the forwards that are `planned`."""
    forwards = {override.owner: override.value for override in planned if override.name == "forward"}
    overrides = []
    for index, block in enumerate(find_blocks(model)):
        is_packed = any(isinstance(forwards.get(layer), packed_attention.PackedAttention) for layer in block.modules())
        overrides.append(
            Override(block, "forward", SequenceParallelBlock(block, index, forwards.get(block), is_packed))
        )
    return overrides


def _bytes(parameters: Iterable[torch.Tensor]) -> int:
    return sum(param.numel() * param.element_size() for param in parameters)


def device_memory(device: torch.device) -> int:
    """Return the bytes that this process can have: on a GPU, without those that other processes hold."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
