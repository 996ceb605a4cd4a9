"""Weights mode: find the attention and MLP layers of a tower, and shard them by heads and columns.

Both have one shape: some linear layers fan out, something happens to each head or column on its
own, and a last linear layer sums up. That shape is found by watching a layer run, and the split is
kept only if the ranks' partial outputs add up to the whole layer's.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..analysis import probe
from ..analysis.plans import Plan, plan_for
from ..analysis.probe import TOKENS, Unfit, noise
from ..ranks.group import Ranks
from . import attention
from .linear import ColumnLinear, RowLinear

HEADS = ("num_heads", "num_attention_heads", "n_heads")
WIDTHS = ("attn_dim", "embed_dim", "all_head_size", "dim")
PACKED_ARGUMENTS = ("position_embeddings", "cu_seqlens", "rotary_pos_emb", "max_seqlen", "head_mask")
MOST_LINEARS = 5  # q, k, v, a gate and the output

Change = tuple[Any, str, Any]  # the arguments of a setattr


@dataclass(frozen=True)
class Recipe:
    """How one kind of layer is split."""

    columns: tuple[str, ...]
    row: str
    head_dim: int  # 0 for an MLP
    paired: bool  # its forward returns a tuple
    own_forward: bool = True


@dataclass
class Sharding:
    """Everything that splitting a tower will change. Nothing is touched until the changes are made."""

    changes: list[Change] = field(default_factory=list)
    split: list[str] = field(default_factory=list)
    whole: dict[str, str] = field(default_factory=dict)  # layer -> why


def plan(model: nn.Module, ranks: Ranks, prefix: str = "") -> Sharding:
    sharding = Sharding()
    recipes: dict[str, Recipe | str] = {}
    uses: dict[int, int] = {}
    for _, param in model.named_parameters(remove_duplicate=False):
        uses[id(param)] = uses.get(id(param), 0) + 1

    def recipe_for(layer: nn.Module) -> Recipe | str:
        try:
            probe.check_known(layer)
        except Unfit as reason:
            return str(reason)
        if any(uses[id(param)] > 1 for param in layer.parameters()):
            return "it shares weights with another layer"
        key = probe.fingerprint(layer)
        if key not in recipes:
            try:
                with probe.sandbox():
                    recipes[key] = _find_recipe(probe.twin(layer), ranks.size)
            except Unfit as reason:
                recipes[key] = str(reason)
        return recipes[key]

    def visit(layer: nn.Module, name: str) -> None:
        split, whole = len(sharding.split), len(sharding.whole)
        for child_name, child in layer.named_children():
            visit(child, f"{name}.{child_name}".lstrip("."))
        linears = sum(isinstance(m, nn.Linear) for m in layer.modules())
        if len(sharding.split) > split or isinstance(layer, (nn.ModuleList, nn.ModuleDict)):
            return
        if not (2 <= linears <= MOST_LINEARS or _heads(layer)):
            return
        found = recipe_for(layer) if 2 <= linears <= MOST_LINEARS else "it is an unknown kind of attention"
        if isinstance(found, Recipe):
            for inner in list(sharding.whole)[whole:]:
                del sharding.whole[inner]
            sharding.split.append(name)
            sharding.changes += _changes(layer, name, found, ranks)
        elif len(sharding.whole) == whole:
            sharding.whole[name] = found

    visit(model, prefix)
    return sharding


def shard_width(width: int, size: int, head_dim: int) -> int:
    """Whole heads, or columns aligned for tensor cores: to 64 unless that wastes over 8%, else to 8."""
    if head_dim:
        return -(-width // (size * head_dim)) * head_dim
    wide = -(-width // (size * 64)) * 64
    return wide if wide * size <= width * 1.08 else -(-width // (size * 8)) * 8


def _heads(layer: nn.Module) -> int:
    names = ((plan_for(layer) or Plan()).heads or "", *HEADS)
    return next((vars(layer)[name] for name in names if isinstance(vars(layer).get(name), int)), 0)


def _changes(layer: nn.Module, name: str, recipe: Recipe, ranks: Ranks) -> list[Change]:
    def swap(path: str, build: Callable[..., nn.Module], *args: int) -> Change:
        parent, _, child = path.rpartition(".")
        shard = build(linears[path], f"{name}.{path}", ranks, count, *args)
        return layer.get_submodule(parent), child, shard.train(layer.training)

    linears = {path: m for path, m in layer.named_modules() if isinstance(m, nn.Linear)}
    width = linears[recipe.row].in_features
    count = shard_width(width, ranks.size, recipe.head_dim)
    changes = [swap(path, ColumnLinear, linears[path].out_features // width) for path in recipe.columns]
    changes.append(swap(recipe.row, RowLinear))
    if not recipe.own_forward:
        columns = tuple(path for path in linears if path in recipe.columns)
        local = attention.LocalAttention(layer, columns, recipe.row, recipe.head_dim, recipe.paired)
        changes.append((layer, "forward", local))
    hints = plan_for(layer) or Plan()
    sizes = dict.fromkeys((*WIDTHS, *hints.widths) if recipe.head_dim else hints.widths, (width, count))
    if recipe.head_dim:
        heads = (width // recipe.head_dim, count // recipe.head_dim)
        sizes.update(dict.fromkeys((*HEADS, hints.heads or HEADS[0]), heads))
    for module in layer.modules():
        changes += [(module, key, new) for key, (old, new) in sizes.items() if vars(module).get(key) == old]
    return changes


def _find_recipe(layer: nn.Module, size: int) -> Recipe:
    linears = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear)}
    if any(type(m) is not nn.Linear for m in linears.values()):
        raise Unfit("it has a subclass of Linear")
    names = [p.name for p in inspect.signature(layer.forward).parameters.values() if p.kind != p.VAR_KEYWORD][1:]
    unknown = [name for name in names if name not in (*attention.ARGUMENTS, *PACKED_ARGUMENTS)]
    if unknown and not plan_for(layer):
        raise Unfit(f"its forward takes {', '.join(unknown)}, which may differ by head")
    heads = max(_heads(module) for module in layer.modules())
    calls = _trial_calls(names, next(iter(linears.values())).in_features, linears, heads)

    order: list[str] = []
    hooks = [m.register_forward_hook(partial(_record, order, name)) for name, m in linears.items()]
    try:
        outputs = [layer(x, **extra) for x, extra in calls]
    except Exception as error:
        raise Unfit(f"it does not run on a trial input ({type(error).__name__}: {error})") from error
    for hook in hooks:
        hook.remove()
    if sorted(order) != sorted([*linears] * len(calls)):
        raise Unfit("it does not call each of its linear layers once")
    row, width = order[-1], linears[order[-1]].in_features
    columns = tuple(order[: len(linears) - 1])
    if any(linears[name].out_features % width for name in columns) or (heads and width % heads):
        raise Unfit("its projections differ in width")

    recipe = Recipe(columns, row, width // heads if heads else 0, isinstance(outputs[0], tuple))
    candidates = [recipe]
    if heads and set(names) <= set(attention.ARGUMENTS) and not plan_for(layer):
        candidates.append(replace(recipe, own_forward=False))
    for candidate in candidates:
        if _adds_up(layer, candidate, size, calls, outputs):
            return candidate
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__ and any(p.shape == (width,) for p in module.parameters()):
            raise Unfit(f"its {name} normalises across the split width")
    raise Unfit("a trial split gave a different result")


def _record(order: list[str], name: str, *_: Any) -> None:
    order.append(name)


def _trial_calls(
    names: list[str], width: int, linears: dict[str, nn.Linear], heads: int
) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    packed = "cu_seqlens" in names
    x = noise(TOKENS, width) if packed else noise(2, TOKENS, width)
    extra: dict[str, Any] = {}
    if packed:
        extra["cu_seqlens"] = torch.tensor([0, 2, TOKENS], dtype=torch.int32)
    if heads and "position_embeddings" in names:
        angles = noise(TOKENS, list(linears.values())[-1].in_features // heads)
        extra["position_embeddings"] = (angles.cos(), angles.sin())
    calls = [(x, extra)]
    if not packed:
        calls += [(x, {**extra, name: noise(2, 1, TOKENS, TOKENS)}) for name in attention.MASKS if name in names]
    return calls


class _Rehearsal(Ranks):
    """Plays one rank: records what it would send, and answers with the sum once that is known."""

    sent: torch.Tensor
    total: torch.Tensor | None = None

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self.sent = x.clone()
        return x if self.total is None else self.total.clone()


def _adds_up(layer: nn.Module, recipe: Recipe, size: int, calls: list[Any], outputs: list[Any]) -> bool:
    players = [_Rehearsal(rank, size) for rank in range(size)]
    shards = [copy.deepcopy(layer, {id(p): p for p in layer.parameters()}) for _ in players]
    try:
        for player, shard in zip(players, shards):
            for change in _changes(shard, "", recipe, player):
                setattr(*change)
        for (x, extra), want in zip(calls, outputs):
            for shard in shards:
                shard(x, **extra)
            total = torch.stack([player.sent for player in players]).sum(0)
            for player, shard in zip(players, shards):
                player.total = total
                if not probe.same(probe.first(shard(x, **extra)), probe.first(want)):
                    return False
    except Exception:  # the forward can't cope with a shard
        return False
    return True
