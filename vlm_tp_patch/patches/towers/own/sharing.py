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
from ...runtime.data_flag import OWN_TOWERS

Item = tuple[str, Any]  # a modality, and vLLM's inputs for one item of it
Encode = Callable[[list[Item]], list[torch.Tensor]]
ATTRIBUTE = "_vlm_tp_sharer"
MOST_LOAD = 0.8  # the busiest rank's part of a call, above which the messages may cost more than they save
MOST_PADDED = 2  # the all-gather, in which each rank sends as much as the busiest, over the largest call's outputs
ROOM = 3  # what sharing then holds beside the outputs, in the same unit


def sharer_of(model: Any) -> Sharer | None:
    return getattr(model, ATTRIBUTE, None)


def begin(model: nn.Module, towers: Mapping[str, nn.Module], ranks: Ranks, edits: Edits) -> None:
    sizes = {name: sum(param.nbytes for param in tower.parameters()) for name, tower in towers.items()}
    plans = [TowerPlan(OWN_TOWERS, name, "data", ranks.size, n, n, (), {}, 0) for name, n in sizes.items() if n]
    setattr(model, ATTRIBUTE, Sharer(ranks, plans))
    for plan in plans:
        journal.publish(plan)
    for runner_class in encoder_runner.classes():
        if ATTRIBUTE not in vars(runner_class):
            edits.set(runner_class, ATTRIBUTE, None)
            edits.wrap(runner_class, encoder_runner.PREPARE, _prepare)
            edits.wrap(runner_class, encoder_runner.ENCODE, _encode)


def _prepare(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    hashes, items = original(runner, *args, **kwargs)
    return hashes, _Scheduled(items) if sharer_of(runner.model) else items


def _encode(original: Callable[..., Any], runner: Any, mm_kwargs: list[Item]) -> Any:
    sharer = sharer_of(runner.model)
    if sharer is None:
        return original(runner, mm_kwargs)
    run = sharer.step if isinstance(mm_kwargs, _Scheduled) else sharer.rehearse
    with torch.inference_mode():
        return run(mm_kwargs, lambda items: original(runner, items), runner.device)


class _Scheduled(list[Item]):
    """The items of real requests."""


class Sharer:
    def __init__(self, ranks: Ranks, plans: Sequence[TowerPlan]) -> None:
        self.ranks, self.plans = ranks, plans
        self.journal = journal.TowerJournal(OWN_TOWERS, "the encoder")
        self._largest: dict[str, int] = {}  # the cost of a modality's largest call
        self._refused: dict[str, str] = {}  # a modality -> why its items can't be shared

    def rehearse(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        """vLLM's calls at start-up run whole: any later call may have to, and kernels are tuned on every rank."""
        outputs = encode(items)
        for modality, numbers in _by_modality(items).items():
            self._remember(modality, [_cost(items[number]) for number in numbers])
        torch.empty(ROOM * sum(x.nbytes for x in outputs), dtype=torch.uint8, device=device)  # for vLLM's peak
        return outputs

    def step(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        outputs: dict[int, torch.Tensor] = {}
        try:
            with stopwatch.timing(device):
                for modality, numbers in _by_modality(items).items():  # their costs can't be compared
                    outputs.update(zip(numbers, self._run(modality, [items[n] for n in numbers], encode, device)))
        except OutOfStep as error:
            self.ranks.abandon(error, peers_wait=True)
            raise
        return [outputs[number] for number in range(len(items))]

    def _run(self, modality: str, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]:
        costs = list(map(_cost, items))
        self._remember(modality, costs)
        shares = deal(costs, self.ranks.size)
        reason = self._why_whole(modality, costs, shares)
        if not reason:
            try:
                outputs = share_by_contract(self.ranks, costs, lambda mine: encode([items[n] for n in mine]), device)
            except Indivisible as refusal:
                reason = self._refused[modality] = str(refusal)
                self.journal.fell_back(f"every {modality} {RUNS_WHOLE}", reason)
            else:
                self.journal.ran(modality, ITEMS, len(items), len(shares[self.ranks.rank]))
                return [output.clone() for output in outputs]  # or one cached item would keep the whole all-gather
        self.journal.ran(modality, NONE, len(items), len(items), reason)
        return encode(items)

    def _why_whole(self, modality: str, costs: list[int], shares: list[list[int]]) -> str:
        if modality in self._refused:
            return self._refused[modality]
        if sum(map(bool, costs)) < 2:
            return ONE_ITEM if any(costs) else NO_ITEM
        busiest = max(sum(costs[number] for number in share) for share in shares)
        if busiest > MOST_LOAD * sum(costs):
            return TOO_SLOW
        if busiest * self.ranks.size > MOST_PADDED * self._largest[modality]:
            return "its all-gather would take more memory than vLLM has set aside"
        return ""

    def _remember(self, modality: str, costs: list[int]) -> None:
        self._largest[modality] = max(self._largest.get(modality, 0), sum(costs))


def _by_modality(items: list[Item]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, (modality, _) in enumerate(items):
        numbers.setdefault(modality, []).append(number)
    return numbers


def _cost(item: Item) -> int:
    """The values in its input, unless the client has sent its features."""
    fields = item[1]
    if any(name.endswith("_embeds") for name in fields):
        return 0
    return sum(tensor.numel() for field in fields.values() for tensor in trees.tensors(field.data))
