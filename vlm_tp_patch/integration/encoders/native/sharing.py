"""Shares out a step's images, videos or clips at vLLM's encoder call, which promises one tensor for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ....distributed.group import Group, PeerLost
from ....distributed.sync import Unsupported, all_gather_values, run_on_all_ranks, run_or_fall_back, without_tensors
from ....encoder import timer
from ....encoder.cuda_graph.block_graphs import paused
from ....encoder.inspect.items import assign_items
from ....encoder.strategies.data_parallel import share_by_contract
from ....encoder.validate import precision
from ....encoder.validate.user_hooks import all_hook_tables
from ....patching.edits import Edits
from ....patching.registry import registry
from ....telemetry import events
from ....telemetry.records import ITEMS, NO_ITEM, NONE, ONE_ITEM, RUNS_WHOLE, TOO_SLOW, TowerPlan, summary_of
from ...compat import encoder_runner
from ...compat.encoder_runner import Encode, Item
from ..data_flag import OWN_TOWERS
from .batch import Batch, busiest, cost_of
from .tiles import Tiles

ATTRIBUTE = "_vlm_tp_sharer"
MOST_LOAD = 0.8  # the busiest rank's part of a call, above which the messages may cost more than they save
MOST_PADDED = 2  # the all-gather, in which each rank sends as much as the busiest, over the largest call's outputs
ROOM = 3  # what sharing then holds beside the outputs, in the same unit


def sharer_of(model: Any) -> Sharer | None:
    return getattr(model, ATTRIBUTE, None)


def begin(model: nn.Module, sharer: Sharer, edits: Edits) -> None:
    setattr(model, ATTRIBUTE, sharer)
    sharer.hook_tables = all_hook_tables(model)
    for plan in sharer.plans:
        events.publish(plan)
    encoder_runner.route(edits, sharer_of)


class Sharer:
    """For towers that every rank holds whole."""

    UNSHARED, CONSEQUENCE = NONE, RUNS_WHOLE

    def __init__(self, group: Group, towers: Mapping[str, nn.Module], plans: Sequence[TowerPlan]) -> None:
        self.group, self.plans, self._tiles = group, plans, Tiles(group, towers, self._shared)
        self.towers = towers
        self.hook_tables: list[dict[int, Any]] = []  # of the whole model, whose encoder may run more than its towers
        self.journal = events.TowerEvents(OWN_TOWERS, "the encoder")
        self._failure = ""
        self._largest: dict[str, int] = {}  # the cost of a modality's largest call that was not shared
        self._refused: dict[str, str] = {}  # a kind of batch -> why it can't be shared
        self._tried: set[tuple[str, int]] = set()  # the kinds and ranks whose features have been held against stock's

    @classmethod
    def of_whole(cls, group: Group, towers: Mapping[str, nn.Module]) -> Sharer:
        sizes = {name: sum(param.nbytes for param in tower.parameters()) for name, tower in towers.items()}
        plans = [
            TowerPlan(OWN_TOWERS, name, "data", group.world_size, b, b, (), {}, 0) for name, b in sizes.items() if b
        ]
        return cls(group, towers, plans)

    def rehearse(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """vLLM's calls at start-up are not shared: any later call may not be, and kernels are tuned on every rank."""

        def run() -> list[torch.Tensor]:
            outputs = self._by_modality(self._unshared, items, encode, device)
            self._set_aside(max(sum(x.nbytes for x in outputs), self._tiles.output_bytes), device)
            return outputs

        return run_or_fall_back(self.group, run, partial(encode, items), self._fail)

    def step(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        def run() -> list[torch.Tensor]:
            with timer.timing(device):
                return self._by_modality(self._run, items, encode, device)

        return run_or_fall_back(self.group, run, partial(encode, items), self._fail)

    def _fail(self, error: Exception) -> None:
        """Share nothing from now on. All ranks call it together."""
        self._failure = summary_of(error)
        registry.fail(OWN_TOWERS, error)

    def _by_modality(
        self, run: Callable[..., list[torch.Tensor]], items: list[Item], encode: Encode, device: torch.device
    ) -> list[torch.Tensor]:
        """Their costs can't be compared."""
        outputs: dict[int, torch.Tensor] = {}
        for modality in dict.fromkeys(kind for kind, _ in items):
            numbers = [number for number, (kind, _) in enumerate(items) if kind == modality]
            own = run(modality, [items[n] for n in numbers], encode, device)
            if len(own) != len(numbers):  # vLLM would check that only after this call
                raise ValueError(f"the encoder returned {len(own)} tensors for {len(numbers)} items")
            outputs.update(zip(numbers, own))
        return [outputs[number] for number in range(len(items))]

    def _run(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        def encode_some(numbers: list[int]) -> list[torch.Tensor]:
            return encode([items[number] for number in numbers])

        costs = list(map(cost_of, items))
        shared = self._shared(Batch(modality, modality, costs, encode_some, device, self._witnesses(costs)))
        if not isinstance(shared, str):
            return shared
        with self._tiles.offered(modality) as shared_tiles:
            outputs = self._unshared(modality, items, encode, device)
        if not shared_tiles:
            self.journal.ran(modality, self.UNSHARED, len(items), len(items), shared)
        return outputs

    def _shared(self, batch: Batch) -> list[torch.Tensor] | str:
        """Run the batch data-parallel. Return its outputs, or the reason for falling back, the same on all ranks."""
        if sum(map(bool, batch.costs)) < 2:
            return ONE_ITEM if any(batch.costs) else NO_ITEM
        if reason := self._failure or self._refused.get(batch.kind):
            return reason

        def attempt() -> tuple[list[list[int]], list[torch.Tensor] | str]:
            shares = assign_items(batch.costs, self.group.world_size)
            return shares, self._why_not(batch, shares) or self._share(batch)

        try:
            (shares, outputs), _ = run_on_all_ranks(self.group, attempt)
        except Unsupported as refusal:
            return self._refuse(batch, str(refusal))
        except PeerLost:
            raise
        except Exception as error:
            self._fail(without_tensors(error))
            return self._failure
        if isinstance(outputs, str):
            return outputs
        checked = {(batch.kind, rank) for rank, share in enumerate(shares) if set(share) & set(batch.witnesses)}
        if not checked <= self._tried and not self.matches_stock(batch, outputs):
            return self._refuse(batch, "a whole tower on a rank's share gave other features than stock's way")
        self._tried |= checked
        self.journal.ran(batch.modality, ITEMS, len(batch.costs), len(shares[self.group.rank]))
        return outputs

    def _refuse(self, batch: Batch, reason: str) -> str:
        self._refused[batch.kind] = reason
        self.journal.fell_back(f"every {batch.kind} {self.CONSEQUENCE}", reason)
        return reason

    def _witnesses(self, costs: list[int]) -> list[int]:
        """vLLM's contract vouches for items, and the towers are the same either way."""
        return []

    def _why_not(self, batch: Batch, shares: list[list[int]]) -> str:
        load, total = busiest(batch.costs, shares), sum(batch.costs)
        if load > MOST_LOAD * total:
            return TOO_SLOW
        if load * self.group.world_size > MOST_PADDED * max(total, self._largest.get(batch.modality, 0)):
            return "its all-gather would take more memory than vLLM has set aside"
        return ""

    def _share(self, batch: Batch) -> list[torch.Tensor]:
        """Only items go into the encoder's cache, where each needs memory of its own."""
        copies = batch.kind == batch.modality
        return share_by_contract(self.group, batch.costs, batch.encode, batch.device, self.hook_tables, copies)

    def matches_stock(self, batch: Batch, outputs: list[torch.Tensor]) -> bool:
        """Encode each witness stock's way, and again in float32.

        One at a time: a share has at most half of the largest call that vLLM has profiled, so its float32 activations
        fit in that call's memory. A weight's float32 copy fits where the borrowed weights were.
        """

        def encode(number: int) -> torch.Tensor:
            return batch.encode([number])[0]

        verdicts = []
        with paused():
            for number in batch.witnesses:
                stock = encode(number)
                exact = precision.in_float32(partial(encode, number), self.towers.values(), stock)
                verdicts.append(precision.is_same_result(outputs[number], stock, exact))
        return all(all_gather_values(self.group, all(verdicts)))

    def _unshared(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        self._largest[modality] = max(self._largest.get(modality, 0), sum(map(cost_of, items)))
        with self._tiles.watched(modality):
            return encode(items)

    def _set_aside(self, output_bytes: int, device: torch.device) -> None:
        torch.empty(ROOM * output_bytes, dtype=torch.uint8, device=device)  # for vLLM's peak
