"""When a tower's CUDA graphs are captured, replayed and dropped.

They serve small batches, where launching the kernels takes longer than running them. A rank decides on its own,
since it sends the same with and without them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...distributed.sync import Unsupported, cause
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS
from .. import pytree
from ..call import Call
from ..validate.guard import ModuleGuard
from .tower_capture import Captured, capture

# A capture costs some hundred calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_CAPTURES, CALLS_FOR_A_CAPTURE = 4, 2000


class TowerGraphs:
    """For 1 to `most` items of one form of call. Other calls run eagerly."""

    def __init__(self, watch: ModuleGuard, journal: TowerEvents, most: int) -> None:
        self.watch, self.journal, self.most = watch, journal, most
        self.captured: Captured | None = None
        self._form: Hashable = None  # that of the latest capture
        self._refused: set[Hashable] = set()
        self._calls = self._captures = 0

    def __reduce__(self) -> Any:
        return TowerGraphs, (self.watch, self.journal, self.most)

    def prepare(self, call: Call, memory_is_counted: bool) -> None:
        """Capture, if there are no graphs and this call allows it. Once the host has counted, no new form is."""
        self._calls += 1
        if self.captured is not None and self.captured.reads.has_moved():
            self.drop()
        if self.captured is not None or not self.most or not getattr(call.pixels, "is_cuda", False):
            return
        try:
            form = self._form_of(call)
            if form in self._refused:
                return
            if memory_is_counted and form != self._form:
                raise Unsupported("the engine's memory profile did not include graphs for this form of call")
            if self._captures >= FREE_CAPTURES + self._calls // CALLS_FOR_A_CAPTURE:
                raise Unsupported("the model keeps changing")
            self._capture(call, form)
        except Unsupported as reason:
            self.journal.fell_back(f"{call.method} {NO_GRAPHS}", str(reason))

    def start(self, call: Call) -> Callable[[], Any] | None:
        """Launch the first graph, which sends nothing. The function runs the rest, and returns the output."""
        captured = self.captured
        try:
            if captured is None or self._form_of(call) != self._form or len(call.pixels) not in captured.replays:
                return None
        except Unsupported:
            return None
        (first, *rest), output = captured.replays[len(call.pixels)]
        captured.pixels[: len(call.pixels)].copy_(call.pixels)
        first()

        def finish() -> Any:
            for step in rest:
                step()
            return pytree.unflatten(output.outline, [x.clone() for x in output.tensors], output.classes)

        return finish

    def drop(self) -> None:
        """Give their memory back. The next call captures again."""
        self._refused.clear()
        if self.captured is not None:
            torch.cuda.synchronize(self.captured.pixels.device)
            self.captured = None
            torch.cuda.empty_cache()

    def _capture(self, call: Call, form: Hashable) -> None:
        if self.watch.has_changed():  # the caller has yet to notice, and a capture notes the model anew
            return
        if any(module.training for module in self.watch.model.modules()):
            raise Unsupported("a part of it is in training mode")
        self._captures += 1
        try:
            self.captured, self._form = capture(call, self.most, self.watch), form
        except Exception as error:
            self._refused.add(form)
            raise Unsupported(str(error) if isinstance(error, Unsupported) else cause(error).splitlines()[0]) from None
        finally:
            self.watch.note()

    def _form_of(self, call: Call) -> Hashable:
        pixels, *rest = call.arguments.values()
        if not (isinstance(pixels, torch.Tensor) and pixels.is_cuda and pixels.dim() == 4):
            raise Unsupported("its input is not a stack of images")
        if not all(pytree.is_constant(x) or isinstance(x, set) for x in pytree.leaves(rest)):
            raise Unsupported("it takes tensors besides the pixels")
        if self.watch.model.training or torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing():
            raise Unsupported("it is called in training mode, under autocast or inside another graph")
        if self.watch.foreign_hooks():
            raise Unsupported("it has forward hooks, which a replay would not call")
        return call.method, pixels.shape[1:], pixels.dtype, pixels.device, tuple(call.arguments), repr(rest)
