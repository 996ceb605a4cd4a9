"""Where one of vLLM's own towers can't be built for this TP size, each rank builds and runs all of it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from ...encoder.ranks.protocol import at_start_up, cause
from ...hooks.edits import Edits
from ...hooks.patch import NotNeeded
from ...hooks.registry import registry
from ..compat.communicator import VllmRanks
from ..compat.introspection import arguments
from ..compat.loading import ModelBuilding
from ..compat.options import Engine
from ..compat.solitude import as_the_only_rank

PATCH, MARK = "indivisible-towers", "_mark_tower_model"


def apply(loader: ModuleType, edits: Edits) -> None:
    seam = ModelBuilding(loader)
    interface = getattr(import_module("vllm.model_executor.models.interfaces"), "SupportsMultiModal", None)
    if not hasattr(interface, MARK):
        raise NotNeeded("this vLLM does not mark its towers, so one that TP does not divide stops it as before")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = Engine(seam.config(arguments(original, *args, **kwargs)))
        if engine.multimodal is None or engine.get("parallel_config.tensor_parallel_size") == 1:
            return original(*args, **kwargs)
        builder = _Builder(interface, engine.get("compilation_config.static_forward_context"))
        model, everyones = at_start_up(
            VllmRanks(engine), lambda: builder.build(lambda: original(*args, **kwargs)), lambda _: builder.whole, PATCH
        )
        if any(own.keys() != builder.whole.keys() for own in everyones):
            raise RuntimeError(f"a vision tower could be sharded on some ranks only: {everyones}")
        return model

    edits.wrap(loader, seam.function, initialize)


class _Builder:
    """Tries stock's way first, since only a tower's own code knows which of its counts TP has to divide."""

    def __init__(self, interface: Any, attention_layers: dict[str, Any]) -> None:
        self.interface, self.attention_layers = interface, attention_layers
        self.whole: dict[int, str] = {}  # the number of a mark, in the order of building -> stock's error in it
        self._marks = 0
        self._towers: dict[nn.Module, str] = {}  # a whole tower -> that error

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        layers_before = dict(self.attention_layers)
        while True:
            known, self._marks, self._towers = len(self.whole), 0, {}
            try:
                with Edits() as edits:
                    edits.wrap(self.interface, MARK, self._mark)
                    model = construct()
                break
            except (AssertionError, ValueError):
                if len(self.whole) == known:
                    raise
            self.attention_layers.clear()
            self.attention_layers.update(layers_before)
            gc.collect()  # the first try may hold a whole language model
        for name, tower in model.named_modules():
            if tower in self._towers:
                tower.forward = as_the_only_rank()(tower.forward)  # type: ignore[method-assign]
                registry.note(PATCH, f"every rank runs all of {name}, because sharding it raised {self._towers[tower]}")
        return model

    @contextmanager
    def _mark(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        """With `targets`, the block also builds the language model, and only those classes are the tower."""
        number, self._marks = self._marks, self._marks + 1
        targets = kwargs.get("targets") or ()

        def construct(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._building(number):
                stock(*args, **kwargs)

        with original(model, *args, **kwargs), Edits() as edits, nullcontext() if targets else self._building(number):
            for target in targets if isinstance(targets, tuple) else (targets,):
                edits.wrap(target, "__init__", construct)
            before = set(model.children())
            yield
        if number in self.whole:
            new = (own for own in model.children() if own not in before)
            towers = (own for own in model.modules() if isinstance(own, targets)) if targets else new
            self._towers.update(dict.fromkeys(towers, self.whole[number]))

    @contextmanager
    def _building(self, number: int) -> Iterator[None]:
        try:
            with as_the_only_rank() if number in self.whole else nullcontext():
                yield
        except (AssertionError, ValueError) as error:
            self.whole.setdefault(number, cause(error))
            raise
