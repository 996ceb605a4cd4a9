"""Builds a model with some of its marked towers unsharded, as vLLM would build them at TP=1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import nn

from ....distributed.sync import cause
from ...compat import tower_marks
from ...compat.collectives import single_rank_group
from ...compat.layers import holds_quantized, is_skipped
from ...model_build import rebuild

SPLIT_BY_ANOTHER_PATCH = ("MiniCPMV2_0",)  # it is served under the name of its later versions


class Built(NamedTuple):
    model: nn.Module
    marked: list[nn.Module]  # all of its towers, in the order of building
    replicated: dict[str, nn.Module]  # those that every rank holds in full, by name
    errors: dict[str, str]  # for those of them that stock can't shard: what its way raised
    objection: str  # why the towers are not all replicated, though that was asked for


class _BuildAgain(Exception):
    """An attempt has shown that some tower has to be built the other way."""


class FullTowerBuilder:
    """Replicates all towers if `replicate_all`, and in any case those that stock fails to shard.

    Only a tower's constructor knows which sizes TP has to divide, or whether it has a KV cache. So the model is built,
    and built again after each such finding. There is at most one for each tower, and one objection.
    """

    def __init__(self, interface: Any, compilation_config: Any, replicate_all: bool) -> None:
        self.interface, self.compilation_config, self.replicate_all = interface, compilation_config, replicate_all
        self._errors: dict[int, str] = {}  # by the index of a mark: what stock's way raised in it
        self._on_request: set[int] = set()  # the marks that this attempt replicates because of `replicate_all`
        self._objection = ""

    def build(self, construct: Callable[[], nn.Module]) -> Built:
        free_the_attempt = rebuild.checkpoint(self.compilation_config)
        while True:
            try:
                return self._attempt(construct)
            except _BuildAgain:
                pass
            free_the_attempt()  # out here, where no traceback holds it

    def _attempt(self, construct: Callable[[], nn.Module]) -> Built:
        self._on_request.clear()
        with tower_marks.following(self.interface, self._building_a_tower) as marked:
            model = construct()
        requested = [tower for tower, mark in marked.items() if mark in self._on_request]
        if any(holds_quantized(layer) for tower in requested for layer in tower.modules()):
            self._object("one is quantized")
        replicated = {
            name: tower
            for name, tower in model.named_modules()
            if marked.get(tower) in (*self._on_request, *self._errors) and not is_skipped(tower)
        }
        errors = {name: self._errors[marked[t]] for name, t in replicated.items() if marked[t] in self._errors}
        return Built(model, list(marked), replicated, errors, self._objection)

    @contextmanager
    def _building_a_tower(self, mark: int, model: nn.Module) -> Iterator[None]:
        if self.replicate_all and type(model).__name__ not in SPLIT_BY_ANOTHER_PATCH:
            self._on_request.add(mark)
        stateful_layers = len(self.compilation_config.static_forward_context)
        try:
            with single_rank_group() if mark in (*self._on_request, *self._errors) else nullcontext():
                yield
        except (AssertionError, ValueError) as error:
            if mark in self._errors:  # then sharding was not the cause
                raise
            self._errors[mark] = cause(error)
            raise _BuildAgain from error
        if mark in self._on_request and len(self.compilation_config.static_forward_context) > stateful_layers:
            self._object("one has a KV cache or experts, which vLLM lays out for all ranks")

    def _object(self, reason: str) -> None:
        self.replicate_all, self._objection = False, reason
        raise _BuildAgain
