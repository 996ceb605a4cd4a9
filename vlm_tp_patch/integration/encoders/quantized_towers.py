"""A quantized tower that the Transformers backend can't shard: every rank holds it in full, for data parallelism.

Only the backend's own layers can load it. So the backend builds it, and if one of its parallel layers does not fit,
all of them are built again with vLLM's `disable_tp`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ...distributed.sync import cause, run_at_startup
from ...encoder.options import Options
from ...encoder.overrides import Override, apply_overrides
from ...encoder.tower import ATTRIBUTE, Tower
from ...patching.edits import Edits
from ...patching.registry import registry
from ...telemetry import events
from ...telemetry.records import TowerPlan
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup
from ..compat.layers import cuts_a_group
from ..compat.vllm_group import VllmGroup

T = TypeVar("T")
PARALLEL_LAYERS = ("QKVParallelLinear", "MergedColumnParallelLinear", "ColumnParallelLinear", "RowParallelLinear")


def build(
    patch: str, config: VllmConfigView, model: nn.Module, names: list[str], replace_layers: Callable[[], T]
) -> tuple[T, Tower | None]:
    """Return `replace_layers()`, and the tower if it had to be replicated. `names`: towers, and then projectors."""
    if not names or config.get("quant_config") is None:
        return replace_layers(), None
    group, layers = VllmGroup(config), _ParallelLayers(tuple(f"model.{name}." for name in names))

    def replace() -> T:
        return replace_layers() if config.obstacle or config.get("lora_config") else layers.watch(replace_layers, model)

    result, faults = run_at_startup(group, replace, lambda _: layers.fault, f"{patch}'s building")
    if not any(faults):
        return result, None
    if not all(faults):
        raise RuntimeError(f"the ranks differ in whether they can shard {names[0]}: {faults}")
    layers.replicate()
    registry.note(patch, f"but stock can't shard {layers.fault}, so every rank holds all of {' and '.join(names)}")
    return result, _stock_tower(patch, f"model.{names[0]}", model.get_submodule(names[0]), group)


def _stock_tower(patch: str, name: str, model: nn.Module, group: VllmGroup) -> Tower:
    """Return a Tower that overrides nothing, for its executor alone: no validation in float32 could run its kernels."""
    size = sum(param.nbytes for param in model.parameters())
    plan = TowerPlan(patch, name, "data", group.world_size, size, size)
    options = Options(patch, "data", graphed_items=0, on_error=partial(registry.fail, patch))
    tower = Tower(model, plan, group, events.TowerEvents(patch, name), options)
    apply_overrides([Override(model, ATTRIBUTE, tower)])
    events.publish(plan)
    return tower


class _ParallelLayers:
    """The parallel linear layers that the backend builds under `prefixes`."""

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

    def replicate(self) -> None:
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
    """Return whether a shard of `layer` holds a part of a head. A model's own TP plan shards without knowing them."""
    head_dim = lookup(attention, "head_dim")
    if not isinstance(head_dim, int) or lookup(layer, "gather_output") is not False:
        return False
    return bool(lookup(layer, "output_size") % head_dim == 0 and lookup(layer, "output_size_per_partition") % head_dim)
