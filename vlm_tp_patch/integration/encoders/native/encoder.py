"""Turns each encoder call of a model with native towers into batches for the executor, one for each modality."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ....distributed.group import Group
from ....distributed.sync import run_on_all_ranks, run_or_fall_back
from ....encoder import pytree
from ....encoder.batch import ItemBatch
from ....encoder.cuda_graph.pause import paused
from ....encoder.executor import EncoderExecutor
from ....encoder.replica import NativeTower, Replica
from ....encoder.strategies.base import Strategy
from ....encoder.strategies.baseline import StockReplicated, StockTensorParallel
from ....encoder.strategies.data_parallel import MAX_PADDING
from ....encoder.strategies.data_parallel.items import ItemDataParallel, ItemsOnReplica
from ....encoder.strategies.data_parallel.on_replica import OnReplica
from ....patching.registry import registry
from ....telemetry.events import TowerEvents
from ....telemetry.records import RUNS_AS_STOCK, TowerPlan
from ...compat.encoder_runner import Encode, Item
from ..data_flag import OWN_TOWERS
from .profile import profiling
from .tower_calls import TowerCalls

ATTRIBUTE = "_vlm_tp_encoder"
GATHER_WORKSPACE = 3  # what an all-gather of outputs holds beside them, in multiples of the largest call's outputs
EncodeModality = Callable[[str, list[Item], Encode, torch.device], list[torch.Tensor]]


def native_encoder_of(model: Any) -> NativeEncoder | None:
    return getattr(model, ATTRIBUTE, None)


def replica_of(model: Any) -> Replica | None:
    encoder = native_encoder_of(model)
    return encoder.on_replica.replica if encoder and encoder.on_replica else None


class NativeEncoder:
    """Encodes with `towers` that vLLM has sharded, and which get a replica, or that every rank holds in full."""

    def __init__(self, model: nn.Module, group: Group, towers: Mapping[str, NativeTower], is_sharded: bool) -> None:
        self.model, self.group, self.towers = model, group, {name: tower.module for name, tower in towers.items()}
        self.plans = [
            plan for name, tower in towers.items() if (plan := _plan(name, tower, group, is_sharded)).total_bytes
        ]
        self.events = TowerEvents(OWN_TOWERS, "the encoder")
        self.executor = EncoderExecutor(group, self.events, partial(registry.fail, OWN_TOWERS), has_all_reduces=True)
        state = self.executor.state
        data_parallel = ItemDataParallel(state, model, clones_outputs=True)  # the encoder cache frees them one by one
        self.on_replica = OnReplica(state, Replica(group, towers)) if is_sharded else None
        baseline = StockTensorParallel(state) if is_sharded else StockReplicated(state)
        self.strategies: list[Strategy[ItemBatch]] = [
            ItemsOnReplica(self.on_replica, data_parallel) if self.on_replica else data_parallel,
            baseline,
        ]
        self.tower_calls = TowerCalls(self.executor, self.towers, self.on_replica, baseline, self._max_padded_size)
        self.executor.on_release.append(self.release)
        self._output_bytes = 0  # of the largest call in warm-up

    def warm_up(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """Run a profiling call stock's way: any later call may have to, and every rank has to tune its kernels."""

        def run() -> list[torch.Tensor]:
            outputs = _by_modality(self._run_stock, items, encode, device)
            self._output_bytes = max(self._output_bytes, sum(x.nbytes for x in outputs), self.tower_calls.output_bytes)
            if not self.on_replica:  # without `reserve`, vLLM has to see the all-gather's workspace in its peak
                torch.empty(GATHER_WORKSPACE * self._output_bytes, dtype=torch.uint8, device=device)
            return outputs

        return run_or_fall_back(self.group, run, partial(encode, items), self.executor.disable)

    def execute(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """Return one tensor for each of a step's items."""
        run = partial(_by_modality, self._execute, items, encode, device)
        return run_or_fall_back(self.group, run, partial(encode, items), self.executor.disable)

    def reserve(self, spare: int) -> int:
        """Fill the replica, if the KV cache can give it and its workspace the `spare` bytes. Return what it takes."""
        assert self.on_replica
        needed = self.on_replica.replica.weights.bytes_needed + GATHER_WORKSPACE * self._output_bytes
        if needed > spare:
            reason = f"a replica needs {needed / 1e6:.0f} MB, and the KV cache can spare {spare / 1e6:.0f}"
            self.on_replica.lacks_memory = reason
            self.events.fell_back(f"every call {RUNS_AS_STOCK}", reason)
            return 0
        self.on_replica.replica.fill()
        self.on_replica.lacks_memory = ""
        return needed

    def release(self) -> None:
        """Give the replica's memory back to the device. The next data-parallel call, if any, gathers it again."""
        if self.on_replica:
            self.on_replica.replica.release()
            self._update_cost_model(max_graphed=0)

    def note_graphs(self, on_shard: bool, on_replica: bool) -> None:
        """Tell the cost model which towers have CUDA graphs. Those cover all sizes that are bound by launches."""
        self._update_cost_model(has_tensor_parallel_graphs=on_shard, max_graphed=sys.maxsize if on_replica else 0)

    def _update_cost_model(self, **changes: Any) -> None:
        profiled = self.executor.state.cost_models.profiled
        profiled.update({modality: model._replace(**changes) for modality, model in profiled.items()})

    def _execute(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        def encode_some(indices: list[int]) -> list[torch.Tensor]:
            return encode([items[index] for index in indices])

        def run_stock() -> list[torch.Tensor]:
            with self.tower_calls.offered(modality):
                return self._run_stock(modality, items, encode, device)

        costs = list(map(cost_of, items))
        batch = ItemBatch(modality, costs, encode_some, device, run_stock, self._max_padded_size(modality, sum(costs)))
        outputs = self.executor.execute(batch, self.strategies)
        if self._is_replica_useless():
            self.release()
        return outputs

    def _is_replica_useless(self) -> bool:
        """Return whether data parallelism has been refused for every modality so far, and serves no tiles either."""
        state = self.executor.state
        keys = map(ItemDataParallel.key, state.largest_calls)
        return all(map(state.validations.is_refused, keys)) and not self.tower_calls.are_in_use

    def _max_padded_size(self, modality: str, total: int) -> float:
        """Return the limit on a rank's items, times the number of ranks, in a batch that costs `total`."""
        largest = self.executor.state.largest_calls.get(modality, 0)
        if self.on_replica:  # its activations are as wide as all ranks' together
            return largest
        return MAX_PADDING * max(total, largest)

    def _run_stock(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """Encode `items` stock's way. The first call of a modality is profiled, for the cost model."""
        costs, cost_models = list(map(cost_of, items)), self.executor.state.cost_models
        self.executor.state.note_call(modality, sum(costs))
        with self.tower_calls.observed(modality):
            if not self.on_replica or modality in cost_models.profiled or not all(costs):
                return encode(items)
            with paused(), profiling(self.towers.values(), sum(costs)) as profile:
                outputs = encode(items)
        _, profiles = run_on_all_ranks(self.group, partial(profile, outputs), lambda result: result)
        cost_models.add(modality, profiles[0], device, outputs[0].dtype, (0, 0))
        return outputs


def cost_of(item: Item) -> int:
    """Return the number of values in an item's input, or 0 if the client has sent its features."""
    fields = item[1]
    if any(name.endswith("_embeds") for name in fields):
        return 0
    return sum(tensor.numel() for field in fields.values() for tensor in pytree.tensors(field.data))


def _by_modality(run: EncodeModality, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
    """Run each modality's items by themselves, since their costs have different units."""
    outputs: dict[int, torch.Tensor] = {}
    for modality in dict.fromkeys(modality for modality, _ in items):
        indices = [index for index, item in enumerate(items) if item[0] == modality]
        tensors = run(modality, [items[index] for index in indices], encode, device)
        if len(tensors) != len(indices):  # vLLM would check that only after this call
            raise ValueError(f"the encoder returned {len(tensors)} tensors for {len(indices)} items")
        outputs.update(zip(indices, tensors))
    return [outputs[index] for index in range(len(items))]


def _plan(name: str, tower: NativeTower, group: Group, is_sharded: bool) -> TowerPlan:
    local = sum(param.nbytes for param in tower.module.parameters())
    total = local + (group.world_size - 1) * sum(shard.tensor.nbytes for shard in tower.shards)
    return TowerPlan(OWN_TOWERS, name, "auto" if is_sharded else "data", group.world_size, local, total)
