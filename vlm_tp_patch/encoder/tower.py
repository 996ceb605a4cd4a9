"""Splits one vision tower in place: chooses the mode, has all ranks agree, and takes over its entry points."""

from __future__ import annotations

import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .fast import blocks, stem
from .fast.graphs import Graphs
from .ranks.group import Ranks
from .splits import items as data
from .splits import weights

ENTRY_POINTS = ("forward", "forward_features", "forward_intermediates", "get_intermediate_layers")
AUTO_SHARE = 0.1  # of a device's memory, above which `auto` splits the weights
GRAPHED_ITEMS = 10


class SplitError(RuntimeError):
    """A tower could not be split. Every rank raises it, and none has changed the tower."""


class Tower:
    """A split tower. All ranks create it together, and then call the model with the same input.

    `device` is where the model will run, if it is not there yet.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        mode: str = "auto",
        *,
        name: str = "",
        device: torch.device | None = None,
        graphed_items: int = GRAPHED_ITEMS,
    ) -> None:
        self.model, self.ranks, self.name = model, ranks, name or type(model).__name__
        self.graphs = Graphs(model, graphed_items)
        self.states_read: Sequence[int] = ()  # if known, the other hidden states are not gathered
        self.busy = False  # inside a call that is already shared
        self.indivisible: set[str] = set()  # calls whose output could not be put together
        self.whole_bytes = _bytes(model)
        if mode == "auto":
            tight = self.whole_bytes > AUTO_SHARE * _memory(device or self.device)
            mode = "weights" if any(ranks.exchange(tight)) else "data"
        self.mode = mode

        failure, changes, self.sharding = None, [], weights.Sharding()
        try:
            if mode == "weights" and ranks.size > 1:
                self.sharding = weights.plan(model, ranks, name)
            changes = self.sharding.changes + blocks.plan(model) + stem.plan(model)
            changes += [(model, key, _Entry(self, key)) for key in ENTRY_POINTS if hasattr(model, key)]
        except Exception as error:
            failure = error
        self._agree(failure)
        for change in changes:
            setattr(*change)
        self.sharding.changes = []
        self.batch_norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        vars(model)["_vlm_tp_tower"] = self

    def _agree(self, failure: Exception | None) -> None:
        facts = {"mode": self.mode, "size in bytes": self.whole_bytes, "split layers": self.sharding.split}
        reports = self.ranks.exchange((failure and f"{type(failure).__name__}: {failure}", facts))
        for rank, (problem, _) in enumerate(reports):
            if problem:
                raise SplitError(f"splitting {self.name} failed on rank {rank}: {problem}") from failure
        for rank, (_, theirs) in enumerate(reports):
            for key, value in reports[0][1].items():
                if theirs[key] != value:
                    raise SplitError(f"{self.name}: rank 0 has {key} {value}, but rank {rank} has {theirs[key]}")

    @property
    def device(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))

    @property
    def sharing(self) -> bool:
        """Whether a call made now would be shared out among the ranks."""
        return self.mode == "data" and self.ranks.size > 1 and not self.busy

    def describe(self) -> str:
        text = (
            f"{self.name}: {self.mode} mode on {self.ranks.size} rank{'s' * (self.ranks.size > 1)}, "
            f"{_bytes(self.model) / 1e6:.3f} of {self.whole_bytes / 1e6:.3f} MB of weights per rank"
        )
        reasons: dict[str, dict[str, None]] = {}
        for layer, reason in self.sharding.whole.items():
            reasons.setdefault(reason, {})[layer] = None
        for reason, layers in reasons.items():
            names = layers if len(layers) < 4 else dict.fromkeys(re.sub(r"\.\d+\b", ".*", name) for name in layers)
            text += f"; left whole: {', '.join(names)} ({reason})"
        return text

    def share(self, costs: Sequence[int], encode: Callable[[list[int]], Any]) -> list[torch.Tensor]:
        """One tensor for each item, from `encode(item numbers)`, which may run more than the tower."""
        if self.sharing and len(costs) > 1 and "items" not in self.indivisible:
            with self.working():
                try:
                    return data.share_items(self.ranks, costs, encode, self.device)
                except data.Indivisible as reason:
                    self._stop_sharing("items", reason)
        return list(encode(list(range(len(costs)))))

    def run(self, entry: _Entry, arguments: dict[str, Any]) -> Any:
        method, call = entry.method, entry.call
        if self.sharding.split and arguments.get("output_attentions"):
            raise ValueError("output_attentions needs data mode: in weights mode a rank has only some heads")

        def local(share: dict[str, Any]) -> Any:
            return self.graphs.run(method, call, share)

        sharing = (
            self.sharing and method not in self.indivisible and not any(norm.training for norm in self.batch_norms)
        )
        with self.working():
            self.graphs.prepare(method, call, arguments)
            batch = data.Batch.of(arguments, entry.names) if sharing else None
            if batch is not None and not batch.costs and batch.packed_dim is None:
                return batch.run_empty(local)
            if batch is not None and len(batch.costs) > 1:
                try:
                    return batch.run(self.ranks, local, self.device)
                except data.Indivisible as reason:
                    self._stop_sharing(method, reason)
            return local(arguments)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks a call of the encoder: nested calls are not shared again, and a failure frees the peers."""
        nested, self.busy = self.busy, True
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            if not nested:
                self.ranks.abandon(error)
            raise
        finally:
            self.busy = nested

    def _stop_sharing(self, call: str, reason: Exception) -> None:
        self.indivisible.add(call)
        logging.getLogger("vlm_tp_patch").warning("%s: %s can't be shared among ranks: %s", self.name, call, reason)


class _Entry:
    """Stands in for one of the tower's methods. An object, not a closure, so that deepcopy follows it."""

    def __init__(self, tower: Tower, method: str) -> None:
        self.tower, self.method = tower, method
        self.__wrapped__ = getattr(tower.model, method)
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self.names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.names, args)), **kwargs}
        if not self.names or self.names[0] not in given or len(given) < len(args) + len(kwargs):
            return self.__wrapped__(*args, **kwargs)
        return self.tower.run(self, {self.names[0]: None, **given})

    def call(self, arguments: dict[str, Any]) -> Any:
        pixels, *rest = arguments.items()
        output, read = self.__wrapped__(pixels[1], **dict(rest)), self.tower.states_read
        states = output.get("hidden_states") if read and isinstance(output, dict) else None
        if states:
            wanted = {index % len(states) for index in read}
            output["hidden_states"] = tuple(state if i in wanted else None for i, state in enumerate(states))
        return output


def tower_of(model: nn.Module) -> Tower | None:
    return vars(model).get("_vlm_tp_tower")


def _bytes(model: nn.Module) -> int:
    return sum(param.numel() * param.element_size() for param in model.parameters())


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
