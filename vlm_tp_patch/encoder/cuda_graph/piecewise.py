"""One block at one size, as CUDA graphs on padded rows. Between them, at the breaks, ops run on the real rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from ...distributed.sync import Unsupported
from .. import pytree
from .block_signature import AttentionArg, BlockSignature, RowSpec
from .common import weak_alias

BreakHandler = Callable[..., torch.Tensor]  # (op, *args, **kwargs) -> a result shaped like the first tensor
# Inside `breaks(handler, with_attention)`, vLLM's all-reduces go to the handler, and if asked its attention too.
GraphBreaks = Callable[[BreakHandler, bool], AbstractContextManager[None]]


class AllReduce(partial):
    """Marks the op of a graph break as an all-reduce, which must not run while one rank captures alone."""


def _run_op(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(*args, **kwargs)


class _StaticTensor(NamedTuple):
    """A padded tensor at an address that the graphs use."""

    tensor: torch.Tensor
    axis: int

    def first(self, rows: int) -> torch.Tensor:
        return self.tensor.narrow(self.axis, 0, rows)


class _Break(NamedTuple):
    """An op that runs eagerly between two graphs."""

    op: Callable[..., torch.Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    result: _StaticTensor

    def run(self, values: Sequence[Any], rows: int, handler: BreakHandler) -> None:
        def real(arg: Any) -> Any:
            if isinstance(arg, _StaticTensor):
                return arg.first(rows)
            return values[arg.index] if isinstance(arg, AttentionArg) else arg

        result = handler(self.op, *map(real, self.args), **{name: real(arg) for name, arg in self.kwargs.items()})
        self.result.first(rows).copy_(result)


class PiecewiseGraph:
    def __init__(
        self, block: Callable[..., Any], signature: BlockSignature, inputs: list[Any], breaks: GraphBreaks, pool: Any
    ) -> None:
        """Capture on the current stream. `inputs` are the signature's specs, with a static tensor for each RowSpec."""
        self._size, self._pool = signature.rows_in(inputs), pool
        self._inputs = {
            i: _StaticTensor(inputs[i], spec.axis) for i, spec in enumerate(signature.specs) if type(spec) is RowSpec
        }
        self.pieces: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[_Break] = []
        with warnings.catch_warnings(), breaks(self._record_break, signature.is_packed):
            warnings.simplefilter("ignore")  # the graph after the last break may be empty
            self._begin_piece()
            try:
                output = signature.call(block, inputs)
            finally:
                self.pieces[-1].capture_end()
        self._is_tuple = type(output) is tuple
        self._outputs = list(map(self._static, output if self._is_tuple else [output]))
        if not all(x is None or isinstance(x, _StaticTensor) for x in self._outputs):
            raise Unsupported("a block returns more than tensors")

    def __call__(self, values: Sequence[Any], rows: int, handler: BreakHandler = _run_op) -> Any:
        """Replay for a call with these `values`, and return a copy of the output's real rows."""
        for index, static in self._inputs.items():
            static.first(rows).copy_(values[index])
        for piece, graph_break in zip(self.pieces, self._breaks):
            piece.replay()
            graph_break.run(values, rows, handler)
        self.pieces[-1].replay()
        outputs = [None if x is None else x.first(rows).clone() for x in self._outputs]
        return tuple(outputs) if self._is_tuple else outputs[0]

    def _begin_piece(self) -> None:
        self.pieces.append(torch.cuda.CUDAGraph())
        self.pieces[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _record_break(self, op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        result = torch.empty_like(pytree.tensors((args, kwargs))[0], memory_format=torch.contiguous_format)
        self.pieces[-1].capture_end()
        try:
            static_kwargs = {name: self._static(value) for name, value in kwargs.items()}
            self._breaks.append(_Break(op, list(map(self._static, args)), static_kwargs, self._static(result)))
        finally:
            self._begin_piece()
        return result

    def _static(self, value: Any) -> Any:
        """Refer to a value that leaves a graph, without owning its memory, which the next block may use again."""
        if pytree.is_constant(value) or isinstance(value, AttentionArg):
            return value
        if not isinstance(value, torch.Tensor):
            raise Unsupported(f"a block passes on a {type(value).__name__}")
        spec = RowSpec.of(value, self._size)
        if spec is None or not value.is_cuda:
            raise Unsupported("a block passes on a tensor that has no slice for each token or image")
        return _StaticTensor(weak_alias(value), spec.axis)
