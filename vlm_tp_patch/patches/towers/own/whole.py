"""Builds the towers that a vLLM model marks as if there were one rank."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from ....encoder.ranks.protocol import cause
from ....hooks.edits import Edits
from ...compat.layers import holds_quantized, is_skipped
from ...compat.solitude import as_the_only_rank

MARK = "_mark_tower_model"
SPLIT_BY_ANOTHER_PATCH = ("MiniCPMV2_0",)  # it is served under the name of its later versions


class Builder:
    """All towers if `is_asked`. Else it tries stock's way first: only a tower's code knows what TP has to divide."""

    def __init__(self, interface: Any, attention_layers: dict[str, Any], is_asked: bool) -> None:
        self.interface, self.attention_layers, self.is_asked = interface, attention_layers, is_asked
        self.towers: dict[str, nn.Module] = {}  # those that are whole, by name
        self.errors: dict[str, str] = {}  # what stock's way raised in them, if it was tried
        self.objection = ""  # to what was asked
        self._failed: dict[int, str] = {}  # the number of a mark, in the order of building -> stock's error in it
        self._marks = 0
        self._whole: dict[nn.Module, int] = {}  # a tower -> the number of its mark

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        layers_before = dict(self.attention_layers)
        while True:
            known, self._marks, self._whole = (len(self._failed), self.objection), 0, {}
            try:
                with Edits() as edits:
                    edits.wrap(self.interface, MARK, self._mark)
                    model = construct()
                break
            except (AssertionError, ValueError):
                if (len(self._failed), self.objection) == known:
                    raise
            self.attention_layers.clear()
            self.attention_layers.update(layers_before)
            gc.collect()  # the first try may hold a whole language model
        self.towers = {name: own for name, own in model.named_modules() if own in self._whole and not is_skipped(own)}
        for name, tower in self.towers.items():
            tower.forward = as_the_only_rank()(tower.forward)  # type: ignore[method-assign]
            if self._whole[tower] in self._failed:
                self.errors[name] = self._failed[self._whole[tower]]
        return model

    @contextmanager
    def _mark(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        """With `targets`, the block also builds the language model, and only those classes are the tower."""
        number, self._marks = self._marks, self._marks + 1
        by_choice = self.is_asked and not self.objection and type(model).__name__ not in SPLIT_BY_ANOTHER_PATCH
        is_whole, targets = by_choice or number in self._failed, kwargs.get("targets") or ()

        @contextmanager
        def building() -> Iterator[None]:
            layers = len(self.attention_layers)
            try:
                with as_the_only_rank() if is_whole else nullcontext():
                    yield
            except (AssertionError, ValueError) as error:
                self._failed.setdefault(number, cause(error))
                raise
            if by_choice and len(self.attention_layers) > layers:
                self._object("one has a KV cache or experts, which vLLM lays out for all ranks")

        def construct(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with building():
                stock(*args, **kwargs)

        with original(model, *args, **kwargs), Edits() as edits, nullcontext() if targets else building():
            for target in targets if isinstance(targets, tuple) else (targets,):
                edits.wrap(target, "__init__", construct)
            before = set(model.children())
            yield
        if is_whole:
            new = [own for own in model.children() if own not in before]
            towers = [own for own in model.modules() if isinstance(own, targets)] if targets else new
            if by_choice and any(holds_quantized(layer) for tower in towers for layer in tower.modules()):
                self._object("one is quantized")
            self._whole.update(dict.fromkeys(towers, number))

    def _object(self, reason: str) -> None:
        self.objection = reason
        raise ValueError(reason)
