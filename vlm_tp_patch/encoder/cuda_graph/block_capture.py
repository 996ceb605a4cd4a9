"""Validates graphs for a list of blocks, finds the sizes at which they are faster, and captures those.

Each rank does this alone, so no all-reduce is sent.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported
from .. import pytree
from ..validate import randomness, tolerances
from ..validate.dataflow import Reads
from ..validate.randomness import noise
from .block_signature import AttentionArg, BlockSignature, RowSpec
from .common import no_waiting
from .piecewise import AllReduce, GraphBreaks, PiecewiseGraph

VALIDATION_TOKENS = 307  # a prime, so that no window's length is a factor
MAX_TIME_RATIO = 1.0  # of replay to eager; in a tie, graphs leave the CPU free to launch what follows
REPEATS = 8
ALL_REDUCE_LAUNCHES = 4  # of two copies each: about what an all-reduce over NVLink costs the CPU and the GPU


def _skip_all_reduce(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return args[0] if isinstance(op, AllReduce) else op(*args, **kwargs)


def _simulate_all_reduce(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Spend an all-reduce's time on copies. Eager launches catch up meanwhile, so skipping it would favour graphs."""
    if not isinstance(op, AllReduce):
        return op(*args, **kwargs)
    (x,) = args
    for _ in range(ALL_REDUCE_LAUNCHES):
        torch.cat((x, x))
    return x


class BlockCapture:
    def __init__(self, signatures: dict[nn.Module, BlockSignature], breaks: GraphBreaks, device: torch.device) -> None:
        self.signatures, self.breaks, self.device = signatures, breaks, device
        self.reads = Reads()  # the caller has to keep them alive
        self._buffers: dict[tuple[int, RowSpec], torch.Tensor] = {}  # one for each input, for all blocks and sizes
        self._first_block = next(iter(signatures))  # the one that is timed
        self._sizes = signatures[self._first_block].sizes
        self._stream = torch.cuda.Stream(device)

    def run(self) -> dict[nn.Module, dict[int, PiecewiseGraph]]:
        """Return each block's graphs by size, or nothing if no size is faster than eager code."""
        if not self._sizes:
            return {}
        with randomness.left_as_found(self.device):
            pool = torch.cuda.graph_pool_handle()
            validated = [self._validate(block, pool) for block in self.signatures]  # a pool ends with its graphs
            del validated
            largest = next(filter(self._is_faster, reversed(self._sizes)), 0)
            self._buffers.clear()
            graphs: dict[nn.Module, dict[int, PiecewiseGraph]] = {block: {} for block in self.signatures if largest}
            pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self.device)  # a new one, so that cuBLAS's workspace lies in that pool
            for size in reversed(self._sizes):  # the smaller ones fit in the largest's memory
                if size <= largest:
                    self._warm_up(self._first_block, self._example_values(self._first_block, size))
                    with self._on_capture_stream():
                        for block in self.signatures:
                            graphs[block][size] = self._capture(block, size, pool)
        return graphs

    def _validate(self, block: nn.Module, pool: Any) -> PiecewiseGraph:
        """Raise Unsupported unless a replay, with NaN in its padding, gives the eager block's output."""
        signature = self.signatures[block]
        rows = VALIDATION_TOKENS if signature.is_packed else 1
        values, size = self._example_values(block, rows), signature.size_for(rows)
        wanted = self._warm_up(block, _cloned(values))
        self._warm_up(block, self._example_values(block, size))
        with self._on_capture_stream():
            graph = self._capture(block, size, pool)
        for buffer in self._buffers.values():
            buffer.fill_(torch.nan)
        for got, want in zip(pytree.tensors(graph(values, rows, _skip_all_reduce)), pytree.tensors(wanted)):
            # Another size gets other kernels. A read of the padding shows as NaN.
            if not (want.isfinite().all() and tolerances.is_close(got.float(), want.float(), tolerances.HALF_KERNELS)):
                raise Unsupported("a block's tokens affect each other outside its attention")
        return graph

    def _is_faster(self, size: int) -> bool:
        """Time a graph against the eager block, on the smallest call that would be padded to `size`."""
        block, signature = self._first_block, self.signatures[self._first_block]
        rows = max((smaller for smaller in self._sizes if smaller < size), default=0) + 1
        values = self._example_values(block, rows)
        self._warm_up(block, self._example_values(block, size))
        with self._on_capture_stream():
            graph = self._capture(block, size, torch.cuda.graph_pool_handle())
        with self.breaks(_simulate_all_reduce, signature.is_packed):
            eager = _seconds(lambda: signature.call(_class_forward(block), values))
        return _seconds(lambda: graph(values, rows, _simulate_all_reduce)) <= MAX_TIME_RATIO * eager

    def _warm_up(self, block: nn.Module, values: Sequence[Any]) -> Any:
        """Run eagerly, to load kernels and fill caches, and refuse what a replay would not repeat."""
        signature, random = self.signatures[block], randomness.RandomState(self.device)
        with self.breaks(_skip_all_reduce, signature.is_packed):
            output = signature.call(_class_forward(block), values)
            with no_waiting(), self.reads:
                signature.call(_class_forward(block), _cloned(values))
        if random.has_moved():
            raise Unsupported("a block draws random numbers")
        return output

    def _capture(self, block: nn.Module, size: int, pool: Any) -> PiecewiseGraph:
        inputs = [self._static_input(index, spec, size) for index, spec in enumerate(self.signatures[block].specs)]
        return PiecewiseGraph(_class_forward(block), self.signatures[block], inputs, self.breaks, pool)

    def _static_input(self, index: int, spec: Any, size: int) -> Any:
        if not isinstance(spec, RowSpec):
            return spec
        buffer, shape = self._buffers.get((index, spec)), torch.Size(spec.shape(size))
        if buffer is None or buffer.shape[spec.axis] < size:
            buffer = self._buffers[index, spec] = torch.zeros(shape, dtype=spec.dtype, device=self.device)
        return buffer.view(-1)[: shape.numel()].view(shape)

    def _example_values(self, block: nn.Module, count: int) -> list[Any]:
        def example(spec: Any) -> Any:
            if isinstance(spec, RowSpec):
                return noise(spec.shape(count), spec.dtype, self.device)
            return spec.example(count) if isinstance(spec, AttentionArg) else spec

        return list(map(example, self.signatures[block].specs))

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()


def _class_forward(block: nn.Module) -> Callable[..., Any]:
    return partial(type(block).forward, block)


def _cloned(values: Sequence[Any]) -> list[Any]:
    return [x.clone() if torch.is_tensor(x) else x for x in values]


def _seconds(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
