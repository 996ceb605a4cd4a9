"""Splits vision towers in place: plan on each rank, agree, apply."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..distributed.group import Group, OutOfStep
from ..distributed.sync import PeerError, cause, first_difference, run_at_startup
from ..telemetry import events
from ..telemetry.records import TowerPlan
from .call import Call
from .executor import Runner
from .fused import blocks, packed_attention, patch_embed
from .options import Options
from .overrides import Override, apply_overrides
from .strategies.sequence_parallel.block import SequenceParallelBlock, find_blocks
from .strategies.tensor_parallel import planner

ENTRY_POINTS = ("forward", "forward_features", "forward_intermediates", "get_intermediate_layers")
AUTO_SHARE = 0.1  # of a device's memory, above which `auto` splits the weights


class SplitError(RuntimeError):
    """Towers could not be split. Every rank raises it, and none has changed a tower."""


class Tower(NamedTuple):
    plan: TowerPlan
    runner: Runner


class Planned(NamedTuple):
    """Towers that all ranks have agreed to split, and that are still as they were."""

    towers: list[Tower]
    changes: list[Override]

    def __add__(self, other: Planned) -> Planned:  # type: ignore[override]
        return Planned(self.towers + other.towers, self.changes + other.changes)

    def apply(self) -> list[Tower]:
        apply_overrides(self.changes)
        for tower in self.towers:
            events.publish(tower.plan)
        return self.towers


def plan_towers(models: Mapping[str, nn.Module], group: Group, options: Options) -> Planned:
    """All of them, by name, or SplitError. Every rank calls it, and later calls the models with the same input."""
    planned = Planned([], [])
    for name, model in models.items():
        planned += _agreed_plan(model, name, group, options)
    return planned


def tower_of(model: nn.Module) -> Tower | None:
    return vars(model).get("_vlm_tp_tower")


def _agreed_plan(model: nn.Module, path: str, group: Group, options: Options) -> Planned:
    name = path or type(model).__name__
    what = f"splitting {name}"

    def is_tight() -> bool:
        device = options.device or next((param.device for param in model.parameters()), torch.device("cpu"))
        return options.mode == "auto" and _bytes(model.parameters()) > AUTO_SHARE * device_memory(device)

    def facts(planned: Planned) -> dict[str, Any]:
        plan = planned.towers[0].plan
        return {"mode": plan.mode, "size in bytes": plan.whole_bytes, "split layers": plan.split_layers}

    try:
        _, tight = run_at_startup(group, is_tight, bool, what)
        mode = options.mode if options.mode != "auto" else "weights" if any(tight) else "data"
        planned, everyone = run_at_startup(group, lambda: _plan(model, path, name, mode, group, options), facts, what)
    except OutOfStep:
        raise
    except PeerError as error:
        raise SplitError(str(error)) from None
    except Exception as error:
        raise SplitError(f"{what} failed on rank {group.rank}: {cause(error)}") from error
    difference = first_difference(everyone)
    if difference:
        rank, fact = difference
        raise SplitError(f"{name}: rank 0 has {fact} {everyone[0][fact]}, but rank {rank} has {everyone[rank][fact]}")
    return planned


def _plan(model: nn.Module, path: str, name: str, mode: str, group: Group, options: Options) -> Planned:
    records = events.TowerEvents(options.owner, name)
    sharding = (
        planner.plan(model, group.world_size)
        if mode == "weights" and group.world_size > 1
        else planner.TowerSharding({}, {})
    )
    sharded, fused = sharding.overrides(model, path, group, records), blocks.plan(model)

    shards = [change for change in sharded if isinstance(change.value, nn.Module)]
    replaced = _bytes(p for change in shards for p in getattr(change.owner, change.name).parameters())
    whole_bytes = _bytes(model.parameters())
    plan = TowerPlan(
        options.owner,
        name,
        mode,
        group.world_size,
        bytes_per_rank=whole_bytes - replaced + _bytes(p for change in shards for p in change.value.parameters()),
        whole_bytes=whole_bytes,
        split_layers=tuple(planner.join(path, layer) for layer in sharding.sharded),
        whole_layers={planner.join(path, layer): reason for layer, reason in sharding.replicated.items()},
        fused_blocks=len(fused),
    )
    tower = Tower(plan, Runner(model, plan, group, records, options))
    inner = [
        *sharded,
        *fused,
        *packed_attention.plan(model, {change.owner for change in sharded}),
        *patch_embed.plan(model),
    ]
    if options.mode == "auto" and mode == "data" and group.world_size > 1:
        inner += _dividing(model, inner)
    # The tower may itself be a layer that is split, as a projector is.
    own = {change.name: change.value for change in inner if change.owner is model}
    entries = [
        Override(model, method, _Entry(tower.runner, method, getattr(model, method), own.get(method)))
        for method in ENTRY_POINTS
        if hasattr(model, method)
    ]
    tower.runner.overrides = inner
    return Planned([tower], [*inner, *entries, Override(model, "_vlm_tp_tower", tower)])


def _dividing(model: nn.Module, planned: list[Override]) -> list[Override]:
    """Lets the blocks run on a part of the tokens, with the forwards that are `planned` for them."""
    forwards = {change.owner: change.value for change in planned if change.name == "forward"}
    found = []
    for number, block in enumerate(find_blocks(model)):
        calls_attend = any(
            isinstance(forwards.get(inner), packed_attention.PackedAttention) for inner in block.modules()
        )
        found.append(
            Override(block, "forward", SequenceParallelBlock(block, number, forwards.get(block), calls_attend))
        )
    return found


class _Entry:
    """Stands in for one of the tower's methods. An object, not a closure, so that deepcopy follows it."""

    def __init__(self, runner: Runner, method: str, stock: Any, replacement: Any) -> None:
        self.runner, self.method = runner, method
        self.__wrapped__, self.function = stock, replacement or stock
        parameters = inspect.signature(stock).parameters.values()
        self.positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.by_keyword = all(p.kind != p.POSITIONAL_ONLY for p in list(parameters)[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.positional, args)), **kwargs}  # Signature.bind takes four times as long
        first = self.positional[0] if self.positional else None
        if first in given and len(given) == len(args) + len(kwargs) and self.by_keyword:
            call = Call(self.method, self.function, self.positional, {first: None, **given})
        else:  # no batch of pixels, so it runs whole
            call = Call(self.method, self._unpacking, (), {"arguments": args, **kwargs})
        return self.runner.run(call, lambda: self.__wrapped__(*args, **kwargs))

    def _unpacking(self, args: Any, /, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _bytes(parameters: Iterable[torch.Tensor]) -> int:
    return sum(param.numel() * param.element_size() for param in parameters)


def device_memory(device: torch.device) -> int:
    """Return the bytes that this process can have: on a GPU, without those that other processes hold."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
