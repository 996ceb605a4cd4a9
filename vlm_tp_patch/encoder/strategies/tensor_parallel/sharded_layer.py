"""One attention or MLP layer in weights mode: its shards, its forward and its sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from ....distributed.group import Group
from ....distributed.sync import Unsupported
from ....telemetry.events import TowerEvents
from ....telemetry.records import ONLY_PROJECTIONS, any_block
from ... import pytree
from ...inspect import layers
from ...inspect.plans import Plan, plan_for
from ...overrides import Override, overridden
from ...validate.guard import ModuleGuard, tolerated
from .linear import ColumnLinear, RowLinear, narrow, own_slices
from .local_attention import LocalAttention

WIDTHS = ("attn_dim", "embed_dim", "all_head_size", "dim")
PER_HEAD_OUTPUT = "it returns something for each head"
WITH_WEIGHTS = (None, "eager", "flex_attention")  # the kinds of attention that give something for each head


@dataclass(frozen=True)
class Recipe:
    """How one kind of layer is split."""

    columns: tuple[str, ...]
    row: str
    width: int
    head_dim: int  # 0 for an MLP
    attention: LocalAttention | None  # None: the layer's own forward copes with a shard
    traits: frozenset[layers.Trait]  # of the calls for which the ranks' parts added up
    returns_weights: bool  # with eager attention


def shard_width(width: int, size: int, head_dim: int) -> int:
    """Whole heads, or columns aligned for tensor cores: to 64 unless that wastes over 8%, else to 8."""
    if head_dim:
        return -(-width // (size * head_dim)) * head_dim
    wide = -(-width // (size * 64)) * 64
    return wide if wide * size <= width * 1.08 else -(-width // (size * 8)) * 8


def changes_for(layer: nn.Module, name: str, recipe: Recipe, group: Group, journal: TowerEvents) -> list[Override]:
    count = shard_width(recipe.width, group.world_size, recipe.head_dim)
    forward = ShardedForward(layer, name, recipe, _sizes(layer, recipe, count), group.rank, count, journal)
    return [*_shards(layer, name, recipe, group, count), Override(layer, "forward", forward)]


def _shards(layer: nn.Module, name: str, recipe: Recipe, group: Group, count: int) -> list[Override]:
    changes = []
    for path in (*recipe.columns, recipe.row):
        whole: Any = layer.get_submodule(path)
        if path == recipe.row:
            shard: nn.Module = RowLinear(whole, f"{name}.{path}", group, count)
        else:
            shard = ColumnLinear(whole, f"{name}.{path}", group, count, whole.out_features // recipe.width)
        parent, _, child = path.rpartition(".")
        changes.append(Override(layer.get_submodule(parent), child, shard.train(layer.training)))
    return changes


def _sizes(layer: nn.Module, recipe: Recipe, count: int) -> list[Override]:
    """The attributes that hold the head count and the inner width, with a shard's values."""
    hints = plan_for(layer) or Plan()
    sizes = dict.fromkeys((*WIDTHS, *hints.widths) if recipe.head_dim else hints.widths, (recipe.width, count))
    if recipe.head_dim:
        heads = (recipe.width // recipe.head_dim, count // recipe.head_dim)
        sizes.update(dict.fromkeys((*layers.HEADS, hints.heads or layers.HEADS[0]), heads))
    return [
        Override(module, name, own)
        for module in layer.modules()
        for name, (whole, own) in sizes.items()
        if vars(module).get(name) == whole
    ]


@tolerated
class ShardedForward:
    """Stands in for `layer.forward`.

    A call like those of the trial runs on this rank's heads or columns alone. For any other, the layer runs as
    it always did, on projections that the ranks compute between them.
    """

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        recipe: Recipe,
        sizes: list[Override],
        rank: int,
        count: int,
        journal: TowerEvents,
    ) -> None:
        self.layer, self.name, self.recipe, self.sizes, self.journal = layer, name, recipe, sizes, journal
        self.rank, self.own_heads = rank, count // recipe.head_dim if recipe.head_dim else 0
        self.defaults = layers.parameters_of(layer)
        self.config = next((vars(part)["config"] for part in layer.modules() if "config" in vars(part)), None)
        parts = layer.named_modules(remove_duplicate=False)  # but for the projections, which shards replace
        self.guard = ModuleGuard(layer, [path for path, part in parts if path and not isinstance(part, nn.Linear)])
        self.returns_more = False  # than its output: attention weights, of which a shard has only some

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        try:
            self._check_call(arguments, len(args) + len(kwargs))
        except Unsupported as refusal:
            reason = str(refusal)
        else:
            output = self.run_narrow(arguments)
            self.returns_more = len(pytree.tensors(output)) > 1
            if not self.returns_more:
                return output
            reason = PER_HEAD_OUTPUT
        self.journal.fell_back(f"{any_block(self.name)} {ONLY_PROJECTIONS}", reason)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def _check_call(self, arguments: layers.Arguments, count: int) -> None:
        """Raise Unsupported unless the validation covers this call, which was given `count` arguments."""
        if len(arguments) != count:
            raise Unsupported("its arguments do not fit its forward")
        if self.guard.has_changed():
            is_training = any(module.training for module in self.layer.modules())
            raise Unsupported("it is in training mode" if is_training else "it changed after its validation")
        if self.returns_more or self._may_return_weights():
            raise Unsupported(PER_HEAD_OUTPUT)
        if unseen := layers.traits(arguments, self.defaults) - self.recipe.traits:
            raise Unsupported(f"its validation had no such {min(name for name, _ in unseen)}")

    def _may_return_weights(self) -> bool:
        """A hook on a part may collect them, whatever the layer itself returns."""
        if self.recipe.attention and getattr(self.config, "output_attentions", False):
            return True
        return self.recipe.returns_weights and getattr(self.config, "_attn_implementation", None) in WITH_WEIGHTS

    def run_narrow(self, arguments: dict[str, Any]) -> Any:
        own = {
            name: own_slices(value, 1, self.rank, self.own_heads) if layers.is_per_head(name, value) else value
            for name, value in arguments.items()
        }
        x = own.pop(next(iter(self.defaults)))
        forward = self.recipe.attention or type(self.layer).forward
        with overridden(self.sizes), narrow():  # for this call only: the rest of the model goes by the whole sizes
            return forward(self.layer, x, **own)
