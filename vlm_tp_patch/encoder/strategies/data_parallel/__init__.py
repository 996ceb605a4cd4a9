"""Data parallelism: each rank encodes its items with a full tower, and an all-gather joins the results.

`items.py` serves an ItemBatch, and `tower.py` a TowerBatch. `on_replica.py` puts either on a sharded tower's replica.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from ....telemetry.records import DATA_PARALLEL
from ...batch import Batch
from ...cost_model import busiest_load
from ...inspect.items import assign_items
from ..base import Offer, SharedState, not_applicable

MAX_PADDING = 2  # the all-gather, in which each rank sends as much as the busiest, over the largest call's outputs


def data_parallel_offer(state: SharedState, batch: Batch, run: Callable[[], Any], key: Hashable) -> Offer:
    """Offer to `run` the batch data-parallel, if memory allows."""
    group, costs = state.group, [size.units for size in batch.sizes]
    if busiest_load(costs, group.world_size) * group.world_size > batch.max_padded_size:
        raise not_applicable("data parallelism might need more memory than vLLM has set aside")
    local_items = len(assign_items(costs, group.world_size)[group.rank])
    return Offer(
        DATA_PARALLEL, lambda: state.cost_models[batch.cost_key].data_parallel(batch.sizes), run, local_items, key
    )
