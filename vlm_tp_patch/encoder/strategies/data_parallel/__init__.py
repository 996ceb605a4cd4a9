"""Data parallelism: each rank encodes its items with a full tower, and an all-gather joins the results.

`items.py` serves an ItemBatch, and `tower.py` a TowerBatch. `on_replica.py` puts either on a sharded tower's replica.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ....telemetry.records import DATA_PARALLEL
from ...batch import Batch
from ...inspect.items import assign_items
from ..base import Offer, SharedState, not_applicable

Shards = list[list[int]]  # each rank's items
MAX_PADDING = 2  # the all-gather, in which each rank sends as much as the busiest, over the largest call's outputs


def data_parallel_offer(state: SharedState, batch: Batch, run: Callable[[Shards], Any], key: Hashable) -> Offer:
    """Assign the items to the ranks, and offer to `run` them so, if memory allows."""
    group, sizes = state.group, batch.sizes
    shards = assign_items([size.units for size in sizes], group.world_size)
    if max(sum(sizes[item].units for item in shard) for shard in shards) * group.world_size > batch.max_padded_size:
        raise not_applicable("data parallelism might need more memory than vLLM has set aside")

    def estimate() -> float:
        return state.cost_models[batch.cost_key].data_parallel(sizes, shards)

    return Offer(DATA_PARALLEL, estimate, partial(run, shards), len(shards[group.rank]), key, shards=shards)
