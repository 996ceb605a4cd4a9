"""One block at one size, as CUDA graphs with gaps between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from ...distributed.sync import Unsupported
from .. import pytree
from .block_signature import Form, Passed, Rows
from .common import weak_alias

Leave = Callable[..., torch.Tensor]  # takes a function and its arguments; the result is shaped like the first tensor
# Inside it, the host sends its all-reduces through `Leave`, and its attention too if the tokens are packed.
Gaps = Callable[[Leave, bool], AbstractContextManager[None]]


class AllReduce(partial):
    """Marks the op of a graph break as an all-reduce, which must not run while one rank captures alone."""


def directly(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return function(*args, **kwargs)


class _Held(NamedTuple):
    """A tensor in the graphs' pool. It does not own its memory, which the next block may use again."""

    tensor: torch.Tensor
    axis: int

    @classmethod
    def of(cls, x: torch.Tensor, size: int) -> _Held:
        rows = Rows.of(x, size)
        if rows is None or not x.is_cuda:
            raise Unsupported("a block hands on a tensor that has no slice for each token or image")
        return cls(weak_alias(x), rows.axis)

    def first(self, count: int) -> torch.Tensor:
        return self.tensor.narrow(self.axis, 0, count)


class _Gap(NamedTuple):
    function: Callable[..., torch.Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    result: _Held

    def run(self, values: Sequence[Any], count: int, leave: Leave) -> None:
        def real(own: Any) -> Any:
            return own.first(count) if isinstance(own, _Held) else values[own.index] if isinstance(own, Passed) else own

        result = leave(self.function, *map(real, self.args), **{key: real(own) for key, own in self.kwargs.items()})
        self.result.first(count).copy_(result)


class Replay:
    def __init__(self, block: Callable[..., Any], form: Form, inputs: Sequence[Any], gaps: Gaps, pool: Any) -> None:
        """Captures on the current stream. `inputs` are the form's values, with a static tensor for each `Rows`."""
        self._size, self._pool = inputs[0].shape[form.values[0].axis], pool
        self._inputs = {
            i: _Held(x, own.axis) for i, (x, own) in enumerate(zip(inputs, form.values)) if type(own) is Rows
        }
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._gaps: list[_Gap] = []
        with warnings.catch_warnings(), gaps(self._leave, form.is_packed):
            warnings.simplefilter("ignore")  # a graph after the last gap may be empty
            self._begin()
            try:
                output = form.call(block, inputs)
            finally:
                self.graphs[-1].capture_end()
        self._is_tuple = type(output) is tuple
        self._outputs = list(map(self._hold, output if self._is_tuple else [output]))
        if not all(own is None or isinstance(own, _Held) for own in self._outputs):
            raise Unsupported("a block returns more than tensors")

    def __call__(self, values: Sequence[Any], count: int, leave: Leave = directly) -> Any:
        for index, static in self._inputs.items():
            static.first(count).copy_(values[index])
        for graph, gap in zip(self.graphs, self._gaps):
            graph.replay()
            gap.run(values, count, leave)
        self.graphs[-1].replay()
        outputs = [None if own is None else own.first(count).clone() for own in self._outputs]
        return tuple(outputs) if self._is_tuple else outputs[0]

    def _begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        self.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _leave(self, function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        result = torch.empty_like(pytree.tensors((args, kwargs))[0], memory_format=torch.contiguous_format)
        self.graphs[-1].capture_end()
        try:
            held = {key: self._hold(value) for key, value in kwargs.items()}
            self._gaps.append(_Gap(function, list(map(self._hold, args)), held, self._hold(result)))
        finally:
            self._begin()
        return result

    def _hold(self, value: Any) -> Any:
        if pytree.is_constant(value) or isinstance(value, Passed):
            return value
        if not isinstance(value, torch.Tensor):
            raise Unsupported(f"a block hands on a {type(value).__name__}")
        return _Held.of(value, self._size)
