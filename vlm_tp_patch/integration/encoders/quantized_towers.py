"""A quantized tower that the Transformers backend can't shard: each rank holds all of it, and they share images.

Only the backend's own layers can load it. So the backend builds it, and if one of its parallel layers does not fit,
all of them are built again with vLLM's `disable_tp`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from ...distributed.sync import cause, run_at_startup
from ...encoder.cost_model import spread_evenly
from ...encoder.executor import Runner
from ...encoder.options import Options
from ...encoder.tower import Tower
from ...patching.edits import Edits
from ...patching.registry import registry
from ...telemetry import events
from ...telemetry.records import NONE, ONE_ITEM, TOO_SLOW, TowerPlan
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup
from ..compat.layers import cuts_a_group
from ..compat.vllm_group import VllmGroup

T = TypeVar("T")
PARALLEL_LAYERS = ("QKVParallelLinear", "MergedColumnParallelLinear", "ColumnParallelLinear", "RowParallelLinear")
MOST_LOAD = 0.8  # the busiest rank's part of a call, above which the messages may cost more than they save
MOST_PADDED = 2  # the all-gather, in which each rank sends as much as the busiest, over the call's outputs


def build(
    patch: str, engine: VllmConfigView, model: nn.Module, names: list[str], replace_layers: Callable[[], T]
) -> tuple[T, WholeTower | None]:
    """`replace_layers()`, and the tower if it had to stay whole. `names` are the towers and then their projectors."""
    if not names or engine.get("quant_config") is None:
        return replace_layers(), None
    group, layers = VllmGroup(engine), _ParallelLayers(tuple(f"model.{name}." for name in names))

    def replace() -> T:
        return replace_layers() if engine.obstacle or engine.get("lora_config") else layers.watch(replace_layers, model)

    result, faults = run_at_startup(group, replace, lambda _: layers.fault, f"{patch}'s building")
    if not any(faults):
        return result, None
    if not all(faults):
        raise RuntimeError(f"the ranks differ in whether they can shard {names[0]}: {faults}")
    layers.make_whole()
    registry.note(patch, f"but stock can't shard {layers.fault}, so every rank holds all of {' and '.join(names)}")
    return result, WholeTower(patch, f"model.{names[0]}", model.get_submodule(names[0]), group)


class _ParallelLayers:
    """Those that the backend builds under `prefixes`."""

    def __init__(self, prefixes: tuple[str, ...]) -> None:
        self.prefixes, self.fault = prefixes, ""
        self._arguments: dict[nn.Module, tuple[Any, dict[str, Any]]] = {}

    def watch(self, replace_layers: Callable[[], T], model: nn.Module) -> T:
        from vllm.model_executor.layers import linear

        with Edits() as edits:
            for kind in (getattr(linear, name) for name in PARALLEL_LAYERS):
                if "disable_tp" in inspect.signature(kind.__init__).parameters:
                    edits.wrap(kind, "__init__", self._construct)
            result = replace_layers()
        for parent in model.modules():
            for layer in filter(self._arguments.__contains__, parent.children()):
                if not self.fault and (cuts_a_group(layer) or _cuts_a_head(layer, parent)):
                    self.fault = f"{layer.prefix} (a shard would cut a group or a head)"
        return result

    def make_whole(self) -> None:
        for layer, (args, kwargs) in self._arguments.items():
            vars(layer).clear()
            type(layer).__init__(layer, *args, **{**kwargs, "disable_tp": True})

    def _construct(self, stock: Callable[..., None], layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        if layer in self._arguments or not kwargs.get("prefix", "").startswith(self.prefixes):  # or a base class's turn
            return stock(layer, *args, **kwargs)
        self._arguments[layer] = args, kwargs
        try:
            stock(layer, *args, **kwargs)
        except (AssertionError, ValueError) as error:
            self.fault = self.fault or f"{kwargs['prefix']} ({cause(error).splitlines()[0]})"
            vars(layer).clear()
            stock(layer, *args, **{**kwargs, "disable_tp": True})


def _cuts_a_head(layer: nn.Module, attention: nn.Module) -> bool:
    """A model's own TP plan shards projections without knowing of heads."""
    head_dim = lookup(attention, "head_dim")
    if not isinstance(head_dim, int) or lookup(layer, "gather_output") is not False:
        return False
    return bool(lookup(layer, "output_size") % head_dim == 0 and lookup(layer, "output_size_per_partition") % head_dim)


class WholeTower:
    """The tower itself stays stock's: no trial in float32 could run its kernels."""

    def __init__(self, patch: str, name: str, model: nn.Module, group: VllmGroup) -> None:
        size = sum(param.nbytes for param in model.parameters())
        plan = TowerPlan(patch, name, "data", group.world_size, size, size, (), {}, 0)
        options = Options(patch, "data", graphed_items=0, on_error=lambda error: registry.fail(patch, error))
        runner = Runner(model, plan, group, events.TowerEvents(patch, name), options)
        self.tower, self._largest = Tower(plan, runner), 0
        vars(model)["_vlm_tp_tower"] = self.tower  # for `tower_of`
        events.publish(plan)

    def share_images(
        self, costs: Sequence[int], encode: Callable[[list[int]], Any], host: nn.Module
    ) -> list[torch.Tensor] | None:
        """On None every rank encodes them all. So it does in a call larger than any before, as when vLLM profiles."""
        runner, size = self.tower.runner, self.tower.plan.ranks
        was_profiled, self._largest = sum(costs) <= self._largest, max(sum(costs), self._largest)
        if was_profiled and len(costs) > 1 and spread_evenly(costs, size, min(MOST_LOAD * size, MOST_PADDED)):
            return runner.share(costs, encode, host)
        runner.journal.ran("encoder", NONE, len(costs), len(costs), TOO_SLOW if len(costs) > 1 else ONE_ITEM)
        return None
