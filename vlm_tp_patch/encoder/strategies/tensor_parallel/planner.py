"""Plans tensor parallelism: each rank holds and computes its heads and MLP columns, with two all-reduces a block.

A layer is sharded only if, in validation, the ranks' partial outputs add up to the unsharded layer's.
"""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ....distributed.group import Group
from ....distributed.sync import Unsupported
from ....telemetry.events import TowerEvents
from ... import pytree
from ...inspect import layers
from ...inspect.plans import plan_for
from ...overrides import Override, apply_overrides
from ...validate.layer_check import validate_once
from ...validate.tolerances import is_close
from .local_attention import LocalAttention
from .sharded_layer import LayerSharding, overrides_for

MAX_LINEARS = 5  # q, k, v, a gate and the output


class TowerSharding(NamedTuple):
    """Which of a tower's layers are sharded, and why the others are replicated."""

    sharded: dict[str, LayerSharding]  # by the layer's path in the tower
    replicated: dict[str, str]  # path -> why

    def overrides(self, model: nn.Module, prefix: str, group: Group, events: TowerEvents) -> list[Override]:
        return [
            override
            for path, sharding in self.sharded.items()
            for override in overrides_for(model.get_submodule(path), join(prefix, path), sharding, group, events)
        ]


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}".strip(".")


def plan(model: nn.Module, world_size: int) -> TowerSharding:
    return _Planner(model, world_size).visit(model, "")


class _Planner:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self.world_size = world_size
        self.uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
        self.verdicts: dict[str, LayerSharding | Unsupported] = {}  # by fingerprint

    def visit(self, layer: nn.Module, path: str) -> TowerSharding:
        """Find the innermost layers that can be sharded. Of those that can't, the innermost give the reasons."""
        inner = TowerSharding({}, {})
        for name, child in layer.named_children():
            found = self.visit(child, join(path, name))
            inner.sharded.update(found.sharded)
            inner.replicated.update(found.replicated)
        linears = sum(isinstance(m, nn.Linear) for m in layer.modules())
        looks_right = 2 <= linears <= MAX_LINEARS
        is_container = isinstance(layer, (nn.ModuleList, nn.ModuleDict))
        if inner.sharded or is_container or not (looks_right or layers.heads_of(layer)):
            return inner
        try:
            if not looks_right:
                raise Unsupported("it is an unknown kind of attention")
            return TowerSharding({path: self._validate(layer)}, {})
        except Unsupported as reason:
            return TowerSharding({}, inner.replicated or {path: str(reason)})

    def _validate(self, layer: nn.Module) -> LayerSharding:
        if any(self.uses[id(param)] > 1 for param in layer.parameters()):
            raise Unsupported("its weights are tied to another layer's")
        return validate_once(layer, lambda clone: _find_sharding(clone, self.world_size), self.verdicts)


def _find_sharding(layer: nn.Module, world_size: int) -> LayerSharding:
    """Return how to shard a clone, by its stock forward if possible. Raises Unsupported."""
    columns, row, width, heads, examples, returns_weights = layers.dissect(layer)
    defaults = layers.parameters_of(layer)
    sharding = LayerSharding(columns, row, width, width // heads if heads else 0, None, frozenset(), returns_weights)
    candidates = [sharding]
    if heads and set(list(defaults)[1:]) <= set(layers.PLAIN_ARGUMENTS) and not plan_for(layer):
        as_declared = tuple(name for name, _ in layer.named_modules() if name in columns)
        returns_tuple = isinstance(examples[0][1], tuple)
        candidates.append(
            replace(sharding, attention=LocalAttention(as_declared, row, sharding.head_dim, returns_tuple))
        )

    each_traits = [layers.traits(arguments, defaults) for arguments, _ in examples]
    plain = each_traits[0]
    for candidate in candidates:
        simulation = _Simulation(layer, candidate, world_size)
        failed = [traits - plain for traits, example in zip(each_traits, examples) if not simulation.adds_up(*example)]
        if all(failed):  # each failure has a trait to blame that the plainest call lacks
            return replace(candidate, traits=frozenset().union(*each_traits).difference(*failed))
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__ and any(p.shape == (width,) for p in module.parameters()):
            raise Unsupported(f"its {name} normalises across the sharded width")
    raise Unsupported("its shards gave a different result in validation")


class _SimulatedGroup(Group):
    """One simulated rank: it records what it would send, and answers with the sum once that is known."""

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__(rank, world_size)
        self.sent = torch.empty(0)
        self.total: torch.Tensor | None = None

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self.sent = x.clone()
        return x if self.total is None else self.total.clone()


class _Simulation:
    """Every rank's shard of a layer, in this process."""

    def __init__(self, layer: nn.Module, sharding: LayerSharding, world_size: int) -> None:
        self.groups = [_SimulatedGroup(rank, world_size) for rank in range(world_size)]
        self.shards: list[Any] = [copy.deepcopy(layer, {id(p): p for p in layer.parameters()}) for _ in self.groups]
        for group, shard in zip(self.groups, self.shards):
            apply_overrides(overrides_for(shard, "", sharding, group, TowerEvents("", "")))

    def adds_up(self, arguments: dict[str, Any], want: Any) -> bool:
        """Run twice: first to collect the partial outputs, then with their sum as the all-reduce's result."""
        try:
            self._run(arguments, total=None)
            outputs = self._run(arguments, total=torch.stack([group.sent for group in self.groups]).sum(0))
            return all(is_close(pytree.first(output), pytree.first(want)) for output in outputs)
        except Exception:  # the forward can't cope with a shard
            return False

    def _run(self, arguments: dict[str, Any], total: torch.Tensor | None) -> list[Any]:
        for group in self.groups:
            group.total = total
        return [shard.forward.run_local(arguments) for shard in self.shards]
