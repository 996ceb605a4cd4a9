"""The default mode: the towers stay as stock shards them, and a call whose items are better shared borrows the rest.

Whatever goes wrong in a shared call comes out on all ranks, and stock's way is still there to run it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn

from ....distributed.group import Group
from ....distributed.sync import run_on_all_ranks
from ....encoder import rates, unshard
from ....encoder.cuda_graph.block_graphs import paused
from ....encoder.inspect.items import assign_items
from ....encoder.overrides import Override, overridden
from ....telemetry.records import RUNS_AS_STOCK, STOCK, TOO_SLOW, TowerPlan
from ...compat.collectives import single_rank_group
from ...compat.encoder_runner import Encode, Item
from ..data_flag import OWN_TOWERS
from .batch import Batch, busiest, cost_of
from .sharing import ROOM, Sharer
from .work import Work, observing


class Whole(NamedTuple):
    """What turns a rank's tower into the whole one."""

    tower: nn.Module
    settings: list[Override]
    shards: list[unshard.Shard]


class ChoosingSharer(Sharer):
    UNSHARED, CONSEQUENCE = STOCK, RUNS_AS_STOCK

    def __init__(self, group: Group, wholes: Mapping[str, Whole]) -> None:
        plans, self._sharded_bytes = [], {name: sum(s.tensor.nbytes for s in w.shards) for name, w in wholes.items()}
        for name, whole in wholes.items():
            own, sharded = sum(p.nbytes for p in whole.tower.parameters()), self._sharded_bytes[name]
            plans.append(
                TowerPlan(
                    OWN_TOWERS, name, "auto", group.world_size, own, own + sharded * (group.world_size - 1), (), {}, 0
                )
            )
        towers = {name: whole.tower for name, whole in wholes.items()}
        super().__init__(group, towers, [plan for plan in plans if plan.whole_bytes])
        self.wholes = wholes
        self.lacks_room = "vLLM has not profiled the engine's memory"
        self._output_bytes = 0
        self._rates: rates.Rates | None = None
        self._work: dict[str, Work] = {}

    def take_room(self, spare: int) -> int:
        needed = unshard.bytes_needed(self._shards(self.wholes), self.group.world_size) + ROOM * self._output_bytes
        if needed > spare:
            self.lacks_room = f"sharing needs {needed / 1e6:.0f} MB, and the KV cache can spare {spare / 1e6:.0f}"
            self.journal.fell_back(f"every call {RUNS_AS_STOCK}", self.lacks_room)
            return 0
        self.lacks_room = ""
        return needed

    def _set_aside(self, output_bytes: int, device: torch.device) -> None:
        self._output_bytes = max(self._output_bytes, output_bytes)

    def _unshared(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """The first call of each modality shows what its items cost."""
        cost = sum(map(cost_of, items))
        if modality in self._work or not cost or not all(map(cost_of, items)):
            return super()._unshared(modality, items, encode, device)
        with paused(), observing(self.towers, cost) as seen:
            outputs = super()._unshared(modality, items, encode, device)
        self._work[modality] = run_on_all_ranks(self.group, seen, lambda own: own)[1][0]
        self._rates = self._rates or rates.measure(self.group, device, outputs[0].dtype)
        return outputs

    def _witnesses(self, costs: list[int]) -> list[int]:
        """Each rank's smallest item shows whether its tower was put together rightly."""
        shares = ([number for number in share if costs[number]] for share in assign_items(costs, self.group.world_size))
        return [min(share, key=costs.__getitem__) for share in shares if share]

    def _why_not(self, batch: Batch, shares: list[list[int]]) -> str:
        if self.lacks_room and batch.device.type != "cpu":
            return self.lacks_room
        if batch.modality not in self._work or self._rates is None:
            return "the default mode learns the costs from its first call of each kind"
        if busiest(batch.costs, shares) * self.group.world_size > self._largest[batch.modality]:
            return "a whole tower might need more memory for it than stock's has needed so far"
        work = self._work[batch.modality]
        weights = self.group.world_size * sum(self._sharded_bytes[name] for name in work.towers)
        return "" if work.gains(batch.costs, shares, weights, self._rates) else TOO_SLOW

    def _share(self, batch: Batch) -> list[torch.Tensor]:
        names = self._work[batch.modality].towers
        swaps = unshard.borrow(self.group, self._shards(names))
        for tower, settings, _ in map(self.wholes.__getitem__, names):
            swaps += [*settings, Override(tower, "forward", single_rank_group()(tower.forward))]
        with overridden(swaps), paused() if self._shards(names) else nullcontext():
            return super()._share(batch)

    def _shards(self, names: Iterable[str]) -> list[unshard.Shard]:
        return [shard for name in names for shard in self.wholes[name].shards]
