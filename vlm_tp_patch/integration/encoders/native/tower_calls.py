"""Offers a native tower's call on a stack of tiles or frames to the executor, if the items were not data-parallel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ....encoder import pytree
from ....encoder.batch import TowerBatch
from ....encoder.call import Call, EntryPoint
from ....encoder.executor import EncoderExecutor
from ....encoder.local_runner import LocalRunner
from ....encoder.options import Options
from ....encoder.overrides import Override, is_our_override, overridden
from ....encoder.strategies.base import Strategy
from ....encoder.strategies.data_parallel.on_replica import OnReplica
from ....encoder.strategies.data_parallel.tower import TowerDataParallel, TowerOnReplica
from ....encoder.validate.batch_invariance import BatchInvariance, validate_batch_invariance
from ..data_flag import OWN_TOWERS

MAX_CHANNELS, MAX_PATCH_SIDE = 4, 16
MaxPaddedSize = Callable[[str, int], float]  # takes a modality, and a batch's cost


class TowerCalls:
    def __init__(
        self,
        executor: EncoderExecutor,
        towers: Mapping[str, nn.Module],
        on_replica: OnReplica | None,
        baseline: Strategy[TowerBatch],
        max_padded_size: MaxPaddedSize,
    ) -> None:
        self.executor, self.towers, self.on_replica = executor, towers, on_replica
        self.baseline, self.max_padded_size = baseline, max_padded_size
        self.output_bytes = 0  # of the largest observed call on a stack
        self._takers: dict[str, list[nn.Module]] = {}  # by modality, once observed: the towers that get stacks
        self.with_tiles: set[str] = set()  # the modalities in which such a stack holds tiles, and not an item's patches
        self._modality = ""  # of the call that is under way
        self._entry_points: dict[nn.Module, Override] = {}  # the same objects in each call, for the ModuleGuards
        self._strategies: dict[nn.Module, Strategy[TowerBatch]] = {}

    @contextmanager
    def observed(self, modality: str) -> Iterator[None]:
        """Learn from a modality's first call which towers get stacks, and whether all ranks give them the same.

        A model that communicates outside its towers may distribute the tiles itself, and is left to do so.
        """
        if modality in self._takers:
            yield
            return
        group, collectives_outside = self.executor.group, []
        output_bytes: dict[nn.Module, int] = {}
        sides: list[int] = []

        def observe(tower: nn.Module, call: Call, run_stock: Callable[[], Any]) -> Any:
            with group.on_collective(None):
                output = run_stock()
            if _is_stack(call.pixels):
                size = sum(tensor.nbytes for tensor in pytree.tensors(output))
                output_bytes[tower] = max(output_bytes.get(tower, 0), size)
                sides.append(min(call.pixels.shape[2:]))
            return output

        observers = [_entry_point(tower, observe) for tower in self.towers.values()]
        with overridden(observers), group.on_collective(lambda: collectives_outside.append(True)):
            yield
        if collectives_outside:
            output_bytes.clear()
        elif max(sides, default=0) > MAX_PATCH_SIDE:
            self.with_tiles.add(modality)
        self._takers[modality] = list(output_bytes)
        self.output_bytes = max([self.output_bytes, *output_bytes.values()])

    @property
    def are_in_use(self) -> bool:
        """Whether some tower's call has passed validation."""
        return self.executor.state.validations.has_result_of(BatchInvariance)

    def offered(self, modality: str) -> AbstractContextManager[None]:
        """Route the towers' calls to the executor, in an encoder call that all ranks make."""
        self._modality, towers = modality, self._takers.get(modality, [])
        for tower in towers:
            if tower not in self._entry_points or self._entry_points[tower].value.__wrapped__ != tower.forward:
                self._entry_points[tower] = _entry_point(tower, self._execute)
        return overridden([self._entry_points[tower] for tower in towers])

    def _execute(self, tower: nn.Module, call: Call, run_stock: Callable[[], Any]) -> Any:
        if not _is_stack(call.pixels) or len(call.pixels) < 2:
            return run_stock()
        limit = self.max_padded_size(self._modality, call.pixels.numel())
        batch = TowerBatch(tower, call, call.pixels.device, run_stock, modality=self._modality, max_padded_size=limit)
        if tower not in self._strategies:
            self._strategies[tower] = self._make_strategy(tower)
        return self.executor.execute(batch, [self._strategies[tower], self.baseline])

    def _make_strategy(self, tower: nn.Module) -> Strategy[TowerBatch]:
        state = self.executor.state
        local = LocalRunner(tower, self.executor.events, Options(OWN_TOWERS, graphed_items=0), state.group.world_size)
        local.guard.snapshot()
        state.validations.on_clear.append(local.forget_validation)
        data_parallel = TowerDataParallel(state, local, partial(self._validate, tower))
        return TowerOnReplica(self.on_replica, data_parallel) if self.on_replica else data_parallel

    def _validate(self, tower: nn.Module, call: Call, num_items: int) -> BatchInvariance:
        group = self.executor.group
        with self.on_replica.replica.active() if self.on_replica else nullcontext():
            overrides, shared = _as_stock_in_float32(tower)
            with overridden(overrides), group.forbid_collectives(), group.as_single_rank():
                return validate_batch_invariance(tower, shared, call, num_items, group.world_size)


def _entry_point(tower: nn.Module, handler: Callable[..., Any]) -> Override:
    return Override(tower, "forward", EntryPoint(partial(handler, tower), "forward", tower.forward))


def _is_stack(pixels: Any) -> bool:
    return (
        torch.is_tensor(pixels) and pixels.dim() == 4 and pixels.shape[1] <= MAX_CHANNELS and pixels.is_floating_point()
    )


def _stock_forward(module: nn.Module) -> Any:
    """Return the forward that `module` would have without our overrides. It may be the user's."""
    forward = module.forward
    while is_our_override(forward):
        forward = getattr(forward, "__wrapped__", MethodType(type(module).forward, module))
    return forward


def _as_stock_in_float32(tower: nn.Module) -> tuple[list[Override], list[Any]]:
    """Return the overrides under which `tower` can be cloned for float32, and the objects that the clone must share."""
    overrides, shared = [], []
    for module in tower.modules():
        if "forward" in vars(module):
            overrides.append(Override(module, "forward", _stock_forward(module)))
        if hasattr(module, "attn_backend") and "_forward_method" in vars(module):  # FlashAttention has no float32
            overrides.append(Override(module, "_forward_method", module.forward_native))
        for name, value in vars(module).items():
            if isinstance(value, torch.dtype) and value.is_floating_point:
                overrides.append(Override(module, name, torch.float32))
            elif type(value).__module__.startswith("vllm.") and name != "config":
                shared.append(value)  # a VllmConfig leads to the language model and its KV cache
    return overrides, shared
