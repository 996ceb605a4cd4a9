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
from ...overrides import Override, apply_overrides
from ...validate.guard import ModuleGuard, tolerated
from .linear import ColumnLinear, RowLinear, local_columns, local_slices
from .local_attention import LocalAttention

WIDTHS = ("attn_dim", "embed_dim", "all_head_size", "dim")
PER_HEAD_OUTPUT = "it returns something for each head"
WITH_WEIGHTS = (None, "eager", "flex_attention")  # the kinds of attention that give something for each head


@dataclass(frozen=True)
class LayerSharding:
    """How one kind of layer is sharded."""

    columns: tuple[str, ...]  # the column-parallel linear layers
    row: str  # the row-parallel one
    width: int  # between them, unsharded
    head_dim: int  # 0 for an MLP
    attention: LocalAttention | None  # None: the layer's stock forward copes with a shard
    traits: frozenset[layers.Trait]  # of the calls for which the ranks' partial outputs added up
    returns_weights: bool  # with eager attention


def shard_width(width: int, world_size: int, head_dim: int) -> int:
    """Return a rank's columns: entire heads, or a multiple of 64 for tensor cores (of 8 if that wastes over 8%)."""
    if head_dim:
        return -(-width // (world_size * head_dim)) * head_dim
    wide = -(-width // (world_size * 64)) * 64
    return wide if wide * world_size <= width * 1.08 else -(-width // (world_size * 8)) * 8


def overrides_for(
    layer: nn.Module, name: str, sharding: LayerSharding, group: Group, events: TowerEvents
) -> list[Override]:
    """Return this rank's shards of the layer's projections, and its forward override."""
    count = shard_width(sharding.width, group.world_size, sharding.head_dim)
    forward = ShardedForward(layer, name, sharding, _sizes(layer, sharding, count), group.rank, count, events)
    return [*_shards(layer, name, sharding, group, count), Override(layer, "forward", forward)]


def _shards(layer: nn.Module, name: str, sharding: LayerSharding, group: Group, count: int) -> list[Override]:
    overrides = []
    for path in (*sharding.columns, sharding.row):
        full: Any = layer.get_submodule(path)
        if path == sharding.row:
            shard: nn.Module = RowLinear(full, f"{name}.{path}", group, count)
        else:
            shard = ColumnLinear(full, f"{name}.{path}", group, count, full.out_features // sharding.width)
        parent, _, child = path.rpartition(".")
        overrides.append(Override(layer.get_submodule(parent), child, shard.train(layer.training)))
    return overrides


def _sizes(layer: nn.Module, sharding: LayerSharding, count: int) -> list[Override]:
    """Return overrides that give the layer's head count and inner width a shard's values."""
    hints = plan_for(layer) or Plan()
    sizes = dict.fromkeys((*WIDTHS, *hints.widths) if sharding.head_dim else hints.widths, (sharding.width, count))
    if sharding.head_dim:
        heads = (sharding.width // sharding.head_dim, count // sharding.head_dim)
        sizes.update(dict.fromkeys((*layers.HEADS, hints.heads or layers.HEADS[0]), heads))
    return [
        Override(module, name, local)
        for module in layer.modules()
        for name, (full, local) in sizes.items()
        if vars(module).get(name) == full
    ]


@tolerated
class ShardedForward:
    """The override of `layer.forward`.

    A call like those of the validation runs on this rank's heads or columns alone. Any other falls back to the stock
    forward, in which only the projections are tensor parallel.
    """

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        sharding: LayerSharding,
        sizes: list[Override],
        rank: int,
        count: int,
        events: TowerEvents,
    ) -> None:
        self.layer, self.name, self.sharding, self.sizes, self.events = layer, name, sharding, sizes, events
        self.rank, self.local_heads = rank, count // sharding.head_dim if sharding.head_dim else 0
        self.full_sizes = [Override(module, name, vars(module)[name]) for module, name, _ in sizes]
        self.defaults = layers.parameters_of(layer)
        self.config = next((vars(part)["config"] for part in layer.modules() if "config" in vars(part)), None)
        parts = layer.named_modules(remove_duplicate=False)  # except the projections, which shards replace
        self.guard = ModuleGuard(layer, [path for path, part in parts if path and not isinstance(part, nn.Linear)])
        self.returns_more = False  # than its output: attention weights, of which a shard has only some

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(self.defaults, args)), **kwargs}
        try:
            self._check_call(arguments, len(args) + len(kwargs))
        except Unsupported as refusal:
            reason = str(refusal)
        else:
            output = self.run_local(arguments)
            self.returns_more = len(pytree.tensors(output)) > 1
            if not self.returns_more:
                return output
            reason = PER_HEAD_OUTPUT
        self.events.fell_back(f"{any_block(self.name)} {ONLY_PROJECTIONS}", reason)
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
        if unseen := layers.traits(arguments, self.defaults) - self.sharding.traits:
            raise Unsupported(f"its validation had no such {min(name for name, _ in unseen)}")

    def _may_return_weights(self) -> bool:
        """Tell whether attention weights may be wanted. A hook on a part may take them, whatever the layer returns."""
        if self.sharding.attention and getattr(self.config, "output_attentions", False):
            return True
        return self.sharding.returns_weights and getattr(self.config, "_attn_implementation", None) in WITH_WEIGHTS

    def run_local(self, arguments: dict[str, Any]) -> Any:
        """Run on this rank's heads or columns, with one all-reduce at the end."""
        local = {
            name: local_slices(value, 1, self.rank, self.local_heads) if layers.is_per_head(name, value) else value
            for name, value in arguments.items()
        }
        x = local.pop(next(iter(self.defaults)))
        forward = self.sharding.attention or type(self.layer).forward
        apply_overrides(self.sizes)  # for this call only: the rest of the model goes by the full sizes
        try:
            with local_columns():
                return forward(self.layer, x, **local)
        finally:
            apply_overrides(self.full_sizes)
