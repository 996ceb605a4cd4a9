"""The weights split: each rank holds and computes its heads and MLP columns, with two all-reduces a block.

A layer is split only if, in a trial, the ranks' partial outputs add up to the whole layer's.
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
from .sharded_layer import Recipe, changes_for

MOST_LINEARS = 5  # q, k, v, a gate and the output


class Sharding(NamedTuple):
    split: dict[str, Recipe]  # by the layer's path in the tower
    whole: dict[str, str]  # path -> why

    def changes(self, model: nn.Module, prefix: str, group: Group, journal: TowerEvents) -> list[Override]:
        return [
            change
            for path, recipe in self.split.items()
            for change in changes_for(model.get_submodule(path), join(prefix, path), recipe, group, journal)
        ]


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}".strip(".")


def plan(model: nn.Module, size: int) -> Sharding:
    return _Planner(model, size).visit(model, "")


class _Planner:
    def __init__(self, model: nn.Module, size: int) -> None:
        self.size = size
        self.uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
        self.trials: dict[str, Recipe | Unsupported] = {}  # by fingerprint

    def visit(self, layer: nn.Module, path: str) -> Sharding:
        """The innermost layers that can be split. Of those that can't, the innermost give the reasons."""
        inner = Sharding({}, {})
        for name, child in layer.named_children():
            found = self.visit(child, join(path, name))
            inner.split.update(found.split)
            inner.whole.update(found.whole)
        linears = sum(isinstance(m, nn.Linear) for m in layer.modules())
        looks_right = 2 <= linears <= MOST_LINEARS
        is_container = isinstance(layer, (nn.ModuleList, nn.ModuleDict))
        if inner.split or is_container or not (looks_right or layers.heads_of(layer)):
            return inner
        try:
            if not looks_right:
                raise Unsupported("it is an unknown kind of attention")
            return Sharding({path: self._recipe(layer)}, {})
        except Unsupported as reason:
            return Sharding({}, inner.whole or {path: str(reason)})

    def _recipe(self, layer: nn.Module) -> Recipe:
        if any(self.uses[id(param)] > 1 for param in layer.parameters()):
            raise Unsupported("it shares weights with another layer")
        return validate_once(layer, lambda clone: _find_recipe(clone, self.size), self.trials)


def _find_recipe(layer: nn.Module, size: int) -> Recipe:
    columns, row, width, heads, examples, returns_weights = layers.dissect(layer)
    defaults = layers.parameters_of(layer)
    recipe = Recipe(columns, row, width, width // heads if heads else 0, None, frozenset(), returns_weights)
    candidates = [recipe]
    if heads and set(list(defaults)[1:]) <= set(layers.PLAIN_ARGUMENTS) and not plan_for(layer):
        as_declared = tuple(name for name, _ in layer.named_modules() if name in columns)
        paired = isinstance(examples[0][1], tuple)
        candidates.append(replace(recipe, attention=LocalAttention(as_declared, row, recipe.head_dim, paired)))

    each_traits = [layers.traits(arguments, defaults) for arguments, _ in examples]
    plain = each_traits[0]
    for candidate in candidates:
        rehearsal = _Rehearsal(layer, candidate, size)
        failed = [own - plain for own, example in zip(each_traits, examples) if not rehearsal.adds_up(*example)]
        if all(failed):  # each failure has a trait to blame that the plainest call lacks
            return replace(candidate, traits=frozenset().union(*each_traits).difference(*failed))
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__ and any(p.shape == (width,) for p in module.parameters()):
            raise Unsupported(f"its {name} normalises across the split width")
    raise Unsupported("a trial split gave a different result")


class _Player(Group):
    """Plays one rank: records what it would send, and answers with the sum once that is known."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.sent = torch.empty(0)
        self.total: torch.Tensor | None = None

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self.sent = x.clone()
        return x if self.total is None else self.total.clone()


class _Rehearsal:
    """Every rank's shard of a layer, in this process."""

    def __init__(self, layer: nn.Module, recipe: Recipe, size: int) -> None:
        self.players = [_Player(rank, size) for rank in range(size)]
        self.shards: list[Any] = [copy.deepcopy(layer, {id(p): p for p in layer.parameters()}) for _ in self.players]
        for player, shard in zip(self.players, self.shards):
            apply_overrides(changes_for(shard, "", recipe, player, TowerEvents("", "")))

    def adds_up(self, arguments: dict[str, Any], want: Any) -> bool:
        try:
            self._run(arguments, total=None)
            outputs = self._run(arguments, total=torch.stack([player.sent for player in self.players]).sum(0))
            return all(is_close(pytree.first(output), pytree.first(want)) for output in outputs)
        except Exception:  # the forward can't cope with a shard
            return False

    def _run(self, arguments: dict[str, Any], total: torch.Tensor | None) -> list[Any]:
        for player in self.players:
            player.total = total
        return [shard.forward.run_narrow(arguments) for shard in self.shards]
