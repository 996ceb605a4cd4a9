"""Makes a process that is alone in vLLM's TP group act as the first rank of a larger one."""

from __future__ import annotations

from typing import Any

import torch

from ...encoder.strategies.data_parallel.items import ItemDataParallel
from ...encoder.strategies.data_parallel.on_replica import OnReplica
from ...encoder.strategies.data_parallel.tower import TowerDataParallel
from ...integration.compat.vllm_group import VllmGroup
from ...patching.edits import Edits
from .projection import SpinningGroup


def pretend_peers(group: SpinningGroup, edits: Edits) -> None:
    """Give vLLM's TP group the size of `group`, which then stands in for its collectives and for the shim's."""
    from vllm.distributed import get_tp_group

    if group.world_size == 1:
        return
    coordinator = get_tp_group()
    edits.set(coordinator, "world_size", group.world_size)
    edits.set(coordinator, "ranks", list(range(group.world_size)))
    _replace_collectives(type(coordinator), group, edits)
    _replace_messages(group, edits)
    _follow_shards(group, edits)


def _replace_collectives(coordinator_class: type, group: SpinningGroup, edits: Edits) -> None:
    """Replace the methods below `torch.ops.vllm`, which compiled code calls too. Their results are new tensors."""

    def spend(coordinator: Any, table: Any, result: torch.Tensor) -> torch.Tensor:
        _ = coordinator.device_group  # the shim notices a collective by such a read
        group.spend(table, result.nbytes)
        return result

    def all_reduce(coordinator: Any, x: torch.Tensor) -> torch.Tensor:
        return spend(coordinator, group.link.all_reduce, x.clone())

    def all_gather(coordinator: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        return spend(coordinator, group.link.all_gather, torch.cat([x] * group.world_size, dim))

    def gather(coordinator: Any, x: torch.Tensor, dst: int = 0, dim: int = -1) -> torch.Tensor:
        return all_gather(coordinator, x, dim) if coordinator.world_size > 1 else x

    edits.set(coordinator_class, "_all_reduce_out_place", all_reduce)
    edits.set(coordinator_class, "_all_gather_out_place", all_gather)
    edits.set(coordinator_class, "gather", gather)


def _replace_messages(group: SpinningGroup, edits: Edits) -> None:
    def all_gather_object(ours: VllmGroup, message: Any) -> list[Any]:
        return group.all_gather_object(message) if ours.world_size > 1 else [message]

    edits.set(VllmGroup, "all_gather_object", all_gather_object)
    edits.set(VllmGroup, "all_gather_into", lambda _, rows, local: group.all_gather_into(rows, local))
    edits.set(VllmGroup, "barrier", lambda *_: None)
    edits.set(VllmGroup, "all_are_failing", lambda _: True)
    # Without peers, neither the replica nor stock's shard gives real features.
    edits.set(OnReplica, "_compare_with_stock", lambda *_: None)


def _follow_shards(group: SpinningGroup, edits: Edits) -> None:
    """Tell `group` each rank's items in the shim's data-parallel calls, so that it can answer for the peers."""

    def on_items(original: Any, strategy: Any, batch: Any, encode: Any, shards: Any) -> Any:
        group.shards, group.costs = shards, batch.costs
        return original(strategy, batch, encode, shards)

    def on_tiles(original: Any, strategy: Any, batch: Any, call: Any, chosen: Any, shards: Any, layout: Any) -> Any:
        group.shards = shards
        return original(strategy, batch, call, chosen, shards, layout)

    edits.wrap(ItemDataParallel, "_run", on_items)
    edits.wrap(TowerDataParallel, "run_items", on_tiles)
