"""Routes a tower's calls on a few stacked images to CUDA graphs of the entire call. A change means a new capture.

Its collectives run at graph breaks. So a rank sends the same with and without graphs, and may capture alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...distributed.graph_break import Collective, on_graph_break
from ...distributed.group import Group
from ...distributed.sync import Unsupported, all_gather_values
from ...telemetry import shortcuts
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS
from .. import pytree
from ..call import Call
from ..validate.guard import ModuleGuard
from .cudnn import CudnnAttention
from .functions import Function, FunctionGraphs
from .graph import on_side_stream
from .pool import blocks_may_be_split, hold_free_blocks
from .signature import RowSpec, Signature
from .tuning import tune

# A capture costs some hundred calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_CAPTURES, CALLS_PER_CAPTURE = 4, 2000


class TowerGraphs:
    """A tower's graphs, for 1 to `max_items` items and one signature. Other calls run eagerly."""

    def __init__(self, guard: ModuleGuard, events: TowerEvents, max_items: int) -> None:
        self.guard, self.events, self.max_items = guard, events, max_items
        self.captured: FunctionGraphs | None = None
        self.sizes = frozenset(range(1, max_items + 1))  # that are replayed, once captured
        self._winners: frozenset[int] | None = None  # of this rank's timing
        self._ballast: Any = None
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

    def agree_on_sizes(self, group: Group) -> None:
        """Replay only the sizes that have won on all ranks: a graph may round unlike eager code on a peer."""
        timed = [winners for winners in all_gather_values(group, self._winners) if winners is not None]
        self.sizes = self.sizes.intersection(*timed)

    def start(self, call: Call) -> Callable[[], Any] | None:
        """Launch the first graph, which sends nothing. Return a function that runs the rest and gives the output."""
        try:
            if self.captured is None or self._key_of(call) != self._key or len(call.pixels) not in self.sizes:
                return None
        except Unsupported:
            return None
        rest = self.captured.start(call.method, [call.pixels], len(call.pixels), len(call.pixels))

        def finish() -> Any:
            shortcuts.took(shortcuts.CUDA_GRAPHS)
            return rest()

        return finish

    def drop(self) -> None:
        """Free the graphs' memory. The next call captures again."""
        self._refused.clear()
        if self.captured is not None:
            torch.cuda.synchronize(self.captured.device)
            self.captured = self._ballast = None
            torch.cuda.empty_cache()

    def _capture(self, call: Call, key: Hashable) -> None:
        if self.guard.has_changed():  # the caller has yet to notice, and a capture notes the model anew
            return
        if any(module.training for module in self.guard.model.modules()):
            raise Unsupported("a part of it is in training mode")
        self._captures += 1
        stream = torch.cuda.Stream()
        graphs = _graphs_for(call, self.guard, self.max_items, stream)
        with _alone(), blocks_may_be_split():
            tuned = tune(graphs, Group(), math.inf, only_launch_bound=False)  # cuDNN's attention gains at any size
            self._ballast = hold_free_blocks(graphs.pool, stream, graphs.device) if tuned.sizes else None
        self.guard.snapshot()
        if not tuned.reason:
            self._winners = tuned.sizes
        if not tuned.sizes:
            self._refused.add(key)
            raise Unsupported(tuned.reason or "they are no faster")
        self.captured, self._key = graphs, key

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


def _graphs_for(call: Call, guard: ModuleGuard, max_items: int, stream: torch.cuda.Stream) -> FunctionGraphs:
    example, without_pixels, attention = call.pixels, call.with_pixels(None), CudnnAttention()

    def run(pixels: torch.Tensor) -> Any:
        version = pixels._version
        output = without_pixels.with_pixels(pixels).run()
        if pixels._version != version:
            raise Unsupported("it changes its input in place")
        return output

    signature = Signature((), (RowSpec(0, tuple(example.shape[1:]), example.dtype),), is_packed=False)
    functions: dict[Hashable, Function] = {call.method: Function(run, signature)}
    sizes, capturing = range(1, max_items + 1), partial(on_side_stream, stream)
    return FunctionGraphs(guard.model, functions, sizes, example.device, capturing, lambda: attention)


@contextmanager
def _alone() -> Iterator[None]:
    """Run without the peers: each collective gives zeros. The graphs then serve calls in any of torch's modes."""

    def skip(_: Collective, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            tensor.zero_()

    with torch.inference_mode(False), torch.no_grad(), on_graph_break(skip):
        yield
