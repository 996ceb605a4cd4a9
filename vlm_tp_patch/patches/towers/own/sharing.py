"""Shares out a step's images, videos or clips at vLLM's encoder call, which promises one tensor for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ....encoder import stopwatch, trees
from ....encoder.analysis.items import deal
from ....encoder.ranks.group import OutOfStep, Ranks
from ....encoder.ranks.protocol import Indivisible
from ....encoder.splits.items import share_by_contract
from ....hooks.edits import Edits
from ....observe import journal
from ....observe.records import ITEMS, NO_ITEM, NONE, ONE_ITEM, RUNS_WHOLE, TOO_SLOW, TowerPlan
from ...compat import encoder_runner
from ...compat.encoder_runner import Encode, Item
from ...runtime.data_flag import OWN_TOWERS

ATTRIBUTE = "_vlm_tp_sharer"
MOST_LOAD = 0.8  # the busiest rank's part of a call, above which the messages may cost more than they save
MOST_PADDED = 2  # the all-gather, in which each rank sends as much as the busiest, over the largest call's outputs
ROOM = 3  # what sharing then holds beside the outputs, in the same unit


def sharer_of(model: Any) -> Sharer | None:
    return getattr(model, ATTRIBUTE, None)


def begin(model: nn.Module, sharer: Sharer, edits: Edits) -> None:
    setattr(model, ATTRIBUTE, sharer)
    for plan in sharer.plans:
        journal.publish(plan)
    encoder_runner.route(edits, sharer_of)


class Sharer:
    """For towers that every rank holds whole."""

    UNSHARED, CONSEQUENCE = NONE, RUNS_WHOLE

    def __init__(self, ranks: Ranks, plans: Sequence[TowerPlan]) -> None:
        self.ranks, self.plans = ranks, plans
        self.journal = journal.TowerJournal(OWN_TOWERS, "the encoder")
        self._largest: dict[str, int] = {}  # the cost of a modality's largest call that was not shared
        self._refused: dict[str, str] = {}  # a modality -> why its items can't be shared

    @classmethod
    def of_whole(cls, ranks: Ranks, towers: Mapping[str, nn.Module]) -> Sharer:
        sizes = {name: sum(param.nbytes for param in tower.parameters()) for name, tower in towers.items()}
        return cls(
            ranks, [TowerPlan(OWN_TOWERS, n, "data", ranks.size, b, b, (), {}, 0) for n, b in sizes.items() if b]
        )

    def rehearse(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """vLLM's calls at start-up are not shared: any later call may not be, and kernels are tuned on every rank."""
        outputs = self._by_modality(self._unshared, items, encode, device)
        self._set_aside(outputs, device)
        return outputs

    def step(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        with stopwatch.timing(device):
            return self._by_modality(self._run, items, encode, device)

    def _by_modality(
        self, run: Callable[..., list[torch.Tensor]], items: list[Item], encode: Encode, device: torch.device
    ) -> list[torch.Tensor]:
        """Their costs can't be compared."""
        outputs: dict[int, torch.Tensor] = {}
        try:
            for modality in dict.fromkeys(kind for kind, _ in items):
                numbers = [number for number, (kind, _) in enumerate(items) if kind == modality]
                outputs.update(zip(numbers, run(modality, [items[n] for n in numbers], encode, device)))
        except OutOfStep as error:
            self.ranks.abandon(error, peers_wait=True)
            raise
        return [outputs[number] for number in range(len(items))]

    def _run(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        costs = list(map(cost_of, items))
        shares = deal(costs, self.ranks.size)
        if sum(map(bool, costs)) < 2:
            reason = ONE_ITEM if any(costs) else NO_ITEM
        else:
            reason = self._refused.get(modality) or self._why_not(modality, costs, shares, device)
        if not reason:
            try:
                outputs = self._share(modality, items, encode, device)
            except Indivisible as refusal:
                reason = self._refused[modality] = str(refusal)
                self.journal.fell_back(f"every {modality} {self.CONSEQUENCE}", reason)
            else:
                self.journal.ran(modality, ITEMS, len(items), len(shares[self.ranks.rank]))
                return outputs
        self.journal.ran(modality, self.UNSHARED, len(items), len(items), reason)
        return self._unshared(modality, items, encode, device)

    def _why_not(self, modality: str, costs: list[int], shares: list[list[int]], device: torch.device) -> str:
        if busiest(costs, shares) > MOST_LOAD * sum(costs):
            return TOO_SLOW
        if busiest(costs, shares) * self.ranks.size > MOST_PADDED * max(sum(costs), self._largest.get(modality, 0)):
            return "its all-gather would take more memory than vLLM has set aside"
        return ""

    def _share(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        costs = list(map(cost_of, items))
        return share_by_contract(self.ranks, costs, lambda mine: encode([items[n] for n in mine]), device, copies=True)

    def _unshared(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        self._largest[modality] = max(self._largest.get(modality, 0), sum(map(cost_of, items)))
        return encode(items)

    def _set_aside(self, outputs: Sequence[torch.Tensor], device: torch.device) -> None:
        torch.empty(ROOM * sum(x.nbytes for x in outputs), dtype=torch.uint8, device=device)  # for vLLM's peak


def busiest(costs: Sequence[int], shares: Sequence[Sequence[int]]) -> int:
    return max(sum(costs[number] for number in share) for share in shares)


def cost_of(item: Item) -> int:
    """The values in its input, unless the client has sent its features."""
    fields = item[1]
    if any(name.endswith("_embeds") for name in fields):
        return 0
    return sum(tensor.numel() for field in fields.values() for tensor in trees.tensors(field.data))
