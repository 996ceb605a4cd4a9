"""CUDA graphs of a tower for small batches, where launching the kernels takes longer than running them.

A collective is never captured. A graph ends before it and the next begins after it, so any
communicator works, and a rank that replays sends exactly what a rank that runs eagerly does.
"""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import trees

Collective = Callable[[torch.Tensor], torch.Tensor]
Call = Callable[[dict[str, Any]], Any]

SMALL_BLOCK = 2**20  # PyTorch serves requests up to this size from other segments
_local = threading.local()


def outside_graph(collective: Collective, x: torch.Tensor) -> torch.Tensor:
    """Run `collective(x)`; while a tower is being captured, leave a gap for it instead."""
    gap = getattr(_local, "gap", None)
    if gap is None:
        return collective(x)
    gap(collective, x)
    return x


class Graphs:
    """Graphs for 1 to `most` items of the form that the first call has. Other calls run eagerly."""

    def __init__(self, model: nn.Module, most: int) -> None:
        self.model, self.most = model, most
        self.key: Any = None
        self.tensors: list[torch.Tensor] = []  # what the graphs read
        self.replays: dict[int, tuple[list[Callable[[], Any]], Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Graphs:
        return Graphs(self.model, 0)

    def prepare(self, method: str, call: Call, arguments: dict[str, Any]) -> None:
        """Capture on the first call. In vLLM that is the profiling run, before the KV cache is sized."""
        most, self.most = self.most, 0
        key = self._key(method, arguments) if most else None
        if key is None or any(_foreign_hooks(m) for m in self.model.modules()):
            return
        name, pixels = next(iter(arguments.items()))
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(pixels.device):
                self._capture_all(lambda x: call({**arguments, name: x}), pixels, most)
        except Exception as error:
            self.replays, self.tensors = {}, []
            logging.getLogger("vlm_tp_patch").info("the vision tower runs without CUDA graphs: %s", error)
            return
        modules = list(self.model.modules())
        self.tables: list[Any] = [d for m in modules for d in (m._parameters, m._buffers, m._modules) if d]
        self.hooks = [d for m in modules for d in (m._forward_hooks, m._forward_pre_hooks)]
        self.tensors = list(
            {id(t): t for t in (*self.tensors, *self.model.parameters(), *self.model.buffers())}.values()
        )
        self.key, self.addresses, self.structure = key, self._addresses(), self._structure()

    def run(self, method: str, call: Call, arguments: dict[str, Any]) -> Any:
        if not self.replays or self._key(method, arguments) != self.key:
            return call(arguments)
        pixels = next(iter(arguments.values()))
        if len(pixels) not in self.replays:
            return call(arguments)
        if self._addresses() == self.addresses:  # else the graphs would read memory that is gone
            (first, *rest), output = self.replays[len(pixels)]
            self.pixels[: len(pixels)].copy_(pixels)
            first()
            if self._structure() == self.structure:  # slow, so checked while the GPU works; nothing is sent yet
                for step in rest:
                    step()
                return trees.on_tensors(torch.clone, output)
            torch.cuda.synchronize(pixels.device)
        self.replays, self.tensors = {}, []
        return call(arguments)

    def _key(self, method: str, arguments: dict[str, Any]) -> Any:
        pixels, *rest = arguments.values()
        if not (isinstance(pixels, torch.Tensor) and pixels.is_cuda and pixels.dim() == 4 and len(pixels)):
            return None
        if self.model.training or torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing():
            return None
        if not all(trees.is_constant(x) or isinstance(x, set) for x in trees.leaves(rest)):
            return None
        return method, pixels.shape[1:], pixels.dtype, pixels.device, list(arguments), repr(rest)

    def _addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self.tensors))

    def _structure(self) -> Any:
        """Changes when a parameter or module is replaced, or a hook is added."""
        return list(map(id, chain.from_iterable(map(dict.values, self.tables)))), sum(map(len, self.hooks))

    def _capture_all(self, tower: Callable[[torch.Tensor], Any], example: torch.Tensor, most: int) -> None:
        self.pixels = torch.zeros((most, *example.shape[1:]), dtype=example.dtype, device=example.device)
        self.pool, counts = torch.cuda.graph_pool_handle(), range(most, 0, -1)  # the smaller ones fit in the largest
        with _gaps(lambda *_: None):
            for count in counts:
                tower(self.pixels[:count])
            with _no_waiting(), _Inputs() as inputs:
                for count in counts:
                    tower(self.pixels[:count])
        self.tensors = list(inputs.alive.values())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # new to cuBLAS, whose workspace for it then lands in our pool
            for count in counts:
                self.replays[count] = self._capture(partial(tower, self.pixels[:count]))
            self.ballast = self._claim_pool()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _capture(self, run: Callable[[], Any]) -> tuple[list[Callable[[], Any]], Any]:
        steps: list[Callable[[], Any]] = []
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self.pool, capture_error_mode="thread_local")
            steps.append(graphs[-1].replay)

        def gap(collective: Collective, x: torch.Tensor) -> None:
            graphs[-1].capture_end()
            steps.append(partial(_in_place, collective, _alias(x)))
            begin()

        begin()
        try:
            with _gaps(gap):
                output = trees.on_tensors(torch.Tensor.contiguous, run())
        finally:
            graphs[-1].capture_end()
        if not all(trees.is_constant(x) or torch.is_tensor(x) and x.is_cuda for x in trees.leaves(output)):
            raise TypeError("its output holds more than CUDA tensors")
        return steps, trees.on_tensors(_alias, output)

    def _claim_pool(self) -> Any:
        """Hold the pool's idle blocks as tensors, since memory profilers count only what is allocated."""
        idle: list[int] = []
        for segment in torch.cuda.memory_snapshot():
            if tuple(segment["segment_pool_id"]) == tuple(self.pool) and segment["segment_type"] == "large":
                idle += [b["size"] for b in segment["blocks"] if b["state"] == "inactive" and b["size"] > SMALL_BLOCK]
        held: list[torch.Tensor] = []

        def claim() -> None:
            held.extend(self.pixels.new_empty(size, dtype=torch.uint8) for size in sorted(idle, reverse=True))
            self.pixels.zero_()  # a graph may not be empty

        return self._capture(claim), held


class _Inputs(TorchFunctionMode):
    """Finds the tensors that a call reads and that outlive it, such as those in a cache that may evict them."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.alive.update({id(x): x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)})
        return func(*args, **(kwargs or {}))


def _in_place(collective: Collective, x: torch.Tensor) -> None:
    result = collective(x)
    if result is not x:
        x.copy_(result)


def _alias(x: torch.Tensor) -> torch.Tensor:
    """The memory of contiguous `x` without owning it, so that the pool can use it again."""
    interface = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return raw.view(x.dtype).view(x.shape)


def _foreign_hooks(module: nn.Module) -> bool:
    """A replay calls no hooks. Those of transformers only collect outputs, which the graph holds."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


@contextmanager
def _gaps(gap: Callable[[Collective, torch.Tensor], None]) -> Iterator[None]:
    _local.gap = gap
    try:
        yield
    finally:
        _local.gap = None


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise if the tower reads a value back from the GPU, which a graph would freeze."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
