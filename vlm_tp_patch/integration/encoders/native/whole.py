"""Builds the towers that a vLLM model marks as if there were one rank."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from ....distributed.sync import cause
from ...compat import marks
from ...compat.collectives import single_rank_group
from ...compat.layers import holds_quantized, is_skipped

SPLIT_BY_ANOTHER_PATCH = ("MiniCPMV2_0",)  # it is served under the name of its later versions


class Builder:
    """All towers if `is_asked`. Else it tries stock's way first: only a tower's code knows what TP has to divide."""

    def __init__(self, interface: Any, attention_layers: dict[str, Any], is_asked: bool) -> None:
        self.interface, self.attention_layers, self.is_asked = interface, attention_layers, is_asked
        self.marked: list[nn.Module] = []  # all towers, in the order of building
        self.towers: dict[str, nn.Module] = {}  # those that are whole, by name
        self.errors: dict[str, str] = {}  # what stock's way raised in them, if it was tried
        self.objection = ""  # to what was asked
        self._failed: dict[int, str] = {}  # the number of a mark -> stock's error in it
        self._chosen: set[int] = set()  # the marks that are whole because it was asked

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        layers_before = dict(self.attention_layers)
        while True:
            known, self._chosen = (len(self._failed), self.objection), set()
            try:
                with marks.following(self.interface, self._building) as marked:
                    model = construct()
                chosen = [tower for tower, number in marked.items() if number in self._chosen]
                if any(holds_quantized(layer) for tower in chosen for layer in tower.modules()):
                    del model, chosen
                    self._object("one is quantized")
                break
            except (AssertionError, ValueError):
                if (len(self._failed), self.objection) == known:
                    raise
            marked.clear()
            self.attention_layers.clear()
            self.attention_layers.update(layers_before)
            gc.collect()  # the first try may hold a whole language model
        self.marked = list(marked)
        for name, tower in model.named_modules():
            if marked.get(tower) in (*self._chosen, *self._failed) and not is_skipped(tower):
                self.towers[name] = tower
                tower.forward = single_rank_group()(tower.forward)  # type: ignore[method-assign]
                if marked[tower] in self._failed:
                    self.errors[name] = self._failed[marked[tower]]
        return model

    @contextmanager
    def _building(self, number: int, model: nn.Module) -> Iterator[None]:
        if self.is_asked and not self.objection and type(model).__name__ not in SPLIT_BY_ANOTHER_PATCH:
            self._chosen.add(number)
        layers = len(self.attention_layers)
        try:
            with single_rank_group() if number in (*self._chosen, *self._failed) else nullcontext():
                yield
        except (AssertionError, ValueError) as error:
            self._failed.setdefault(number, cause(error))
            raise
        if number in self._chosen and len(self.attention_layers) > layers:
            self._object("one has a KV cache or experts, which vLLM lays out for all ranks")

    def _object(self, reason: str) -> None:
        self.objection = reason
        raise ValueError(reason)
