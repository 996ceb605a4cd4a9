"""Captures one call in a CUDA graph, and keeps alive what the graph reads."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ...distributed.graph_break import Collective, graph_break, on_graph_break
from ...distributed.sync import Unsupported
from .. import pytree
from ..validate import randomness
from ..validate.dataflow import Reads


class Graph:
    """A call, captured on the current stream. A collective that asks for a graph break runs between two pieces."""

    def __init__(self, run: Callable[[], Any], pool: Any) -> None:
        self._pool = pool
        self._pieces: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[Callable[[], None]] = []
        self._begin_piece()
        try:
            with on_graph_break(self._record_break):
                outline, tensors, classes = pytree.flatten(run())
                tensors = [x.contiguous() for x in tensors]
        finally:
            self._pieces[-1].capture_end()
        self.output = pytree.Flattened(outline, list(map(weak_alias, tensors)), classes)  # until the pool's next replay

    def start(self) -> None:
        """Replay up to the first graph break."""
        self._pieces[0].replay()

    def finish(self) -> None:
        for collective, piece in zip(self._breaks, self._pieces[1:]):
            collective()
            piece.replay()

    def _begin_piece(self) -> None:
        self._pieces.append(torch.cuda.CUDAGraph())
        self._pieces[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _record_break(self, collective: Collective, *tensors: torch.Tensor) -> None:
        self._pieces[-1].capture_end()
        self._breaks.append(partial(graph_break, collective, *map(weak_alias, tensors)))
        self._begin_piece()


def warm_up(run: Callable[[], Any], device: torch.device, reads: Reads) -> None:
    """Run eagerly, to load kernels and fill caches, and then again to refuse what a replay would not repeat.

    It has to come before each capture: one that CUDA itself refuses leaves torch's allocator and generator unusable.
    """
    with randomness.left_as_found(device):
        random = randomness.EveryRandomState(device)
        run()
        if random.has_moved():
            raise Unsupported("it draws random numbers")
        with _no_waiting(), reads:
            run()


class AddressGuard:
    """Notices if the tensors that graphs read move. It keeps their old memory, so that a replay is still harmless."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = list({id(x): x for x in tensors if not x.is_meta}.values())
        self._storages = [x.untyped_storage() for x in self.tensors]
        self._captured_at = self._addresses()

    def has_moved(self) -> bool:
        return self._addresses() != self._captured_at

    def _addresses(self) -> list[int]:
        with torch._C.DisableTorchFunction():  # vLLM's parameters would send each read through Python
            return list(map(torch.Tensor.data_ptr, self.tensors))


def weak_alias(x: torch.Tensor) -> torch.Tensor:
    """Return a view of `x` that does not own its memory, so that the graph pool can use that memory again."""
    if not (x.is_cuda and type(x) is torch.Tensor):
        raise Unsupported("its output holds more than plain CUDA tensors")
    storage = x.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


@contextmanager
def on_side_stream(stream: torch.cuda.Stream | None = None) -> Iterator[None]:
    """Enclose captures. For a new stream, the default, cuBLAS allocates a workspace that lands in their pool."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise if the code inside reads a value back from the GPU, which a graph would freeze."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
