"""Decides when the CUDA graphs of a tower's entire call are captured, replayed and dropped.

They serve small batches, where launching the kernels takes longer than running them. Each rank decides alone,
since it sends the same with and without them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...distributed.sync import Unsupported, cause
from ...telemetry import shortcuts
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS
from .. import pytree
from ..call import Call
from ..validate.guard import ModuleGuard
from .tower_capture import CapturedTower, capture

# A capture costs some hundred calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_CAPTURES, CALLS_PER_CAPTURE = 4, 2000


class TowerGraphs:
    """A tower's graphs, for 1 to `max_items` items and one signature. Other calls run eagerly."""

    def __init__(self, guard: ModuleGuard, events: TowerEvents, max_items: int) -> None:
        self.guard, self.events, self.max_items = guard, events, max_items
        self.captured: CapturedTower | None = None
        self._key: Hashable = None  # the signature of the latest capture
        self._refused: set[Hashable] = set()
        self._calls = self._captures = 0

    def __reduce__(self) -> Any:
        return TowerGraphs, (self.guard, self.events, self.max_items)

    def prepare(self, call: Call, memory_is_counted: bool) -> None:
        """Capture, if there are no graphs and `call` allows it. Once vLLM has counted memory, refuse new signatures."""
        self._calls += 1
        if self.captured is not None and self.captured.reads.has_moved():
            self.drop()
        if self.captured is not None or not self.max_items or not getattr(call.pixels, "is_cuda", False):
            return
        try:
            key = self._key_of(call)
            if key in self._refused:
                return
            if memory_is_counted and key != self._key:
                raise Unsupported("the engine's memory profile did not include graphs for calls with this signature")
            if self._captures >= FREE_CAPTURES + self._calls // CALLS_PER_CAPTURE:
                raise Unsupported("the model keeps changing")
            self._capture(call, key)
        except Unsupported as reason:
            self.events.fell_back(f"{call.method} {NO_GRAPHS}", str(reason))

    def start(self, call: Call) -> Callable[[], Any] | None:
        """Launch the first graph, which sends nothing. Return a function that runs the rest and gives the output."""
        captured = self.captured
        try:
            if captured is None or self._key_of(call) != self._key or len(call.pixels) not in captured.replays:
                return None
        except Unsupported:
            return None
        (first, *rest), output = captured.replays[len(call.pixels)]
        captured.pixels[: len(call.pixels)].copy_(call.pixels)
        first()

        def finish() -> Any:
            shortcuts.took(shortcuts.CUDA_GRAPHS)
            for step in rest:
                step()
            return pytree.unflatten(output.outline, [x.clone() for x in output.tensors], output.classes)

        return finish

    def drop(self) -> None:
        """Free the graphs' memory. The next call captures again."""
        self._refused.clear()
        if self.captured is not None:
            torch.cuda.synchronize(self.captured.pixels.device)
            self.captured = None
            torch.cuda.empty_cache()

    def _capture(self, call: Call, key: Hashable) -> None:
        if self.guard.has_changed():  # the caller has yet to notice, and a capture notes the model anew
            return
        if any(module.training for module in self.guard.model.modules()):
            raise Unsupported("a part of it is in training mode")
        self._captures += 1
        try:
            self.captured, self._key = capture(call, self.max_items, self.guard), key
        except Exception as error:
            self._refused.add(key)
            raise Unsupported(str(error) if isinstance(error, Unsupported) else cause(error).splitlines()[0]) from None
        finally:
            self.guard.snapshot()

    def _key_of(self, call: Call) -> Hashable:
        pixels, *rest = call.arguments.values()
        if not (isinstance(pixels, torch.Tensor) and pixels.is_cuda and pixels.dim() == 4):
            raise Unsupported("its input is not a stack of images")
        if not all(pytree.is_constant(x) or isinstance(x, set) for x in pytree.leaves(rest)):
            raise Unsupported("it takes tensors besides the pixels")
        if self.guard.model.training or torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing():
            raise Unsupported("it is called in training mode, under autocast or inside another graph")
        if self.guard.foreign_hooks():
            raise Unsupported("it has forward hooks, which a replay would not call")
        return call.method, pixels.shape[1:], pixels.dtype, pixels.device, tuple(call.arguments), repr(rest)
