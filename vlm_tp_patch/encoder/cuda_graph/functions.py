"""The CUDA graphs of some functions that run one after another, such as a tower's blocks, at several sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from .. import pytree
from ..validate import tolerances
from ..validate.dataflow import Reads
from ..validate.guard import ModuleGuard
from ..validate.randomness import noise
from .graph import AddressGuard, Graph, warm_up
from .signature import CuSeqlens, MaxSeqlen, RowSpec, Signature
from .tuning import smallest_count

Context = Callable[[], AbstractContextManager[Any]]


class Function(NamedTuple):
    run: Callable[..., Any]
    signature: Signature


class FunctionGraphs:
    """A `Region` with one graph for each function and size. They share a memory pool and their static inputs.

    The functions use the modules of `model`. Captures run inside `capturing`, on its stream. `kernels` encloses the
    code that is captured, and the eager code that it is compared with.
    """

    def __init__(
        self,
        model: nn.Module,
        functions: Mapping[Hashable, Function],
        sizes: Sequence[int],
        device: torch.device,
        capturing: Context,
        kernels: Context = nullcontext,
    ) -> None:
        self.model, self.functions, self.sizes, self.device = model, functions, sizes, device
        self._capturing, self._kernels = capturing, kernels
        self.num_layers = len(functions)
        self.clear()

    def clear(self) -> None:
        self.pool: Any = None
        self.reads = AddressGuard([])
        self._graphs: dict[tuple[Hashable, int], tuple[list[Any], Graph]] = {}  # with the static inputs
        self._buffers: dict[tuple[int, Any], torch.Tensor] = {}  # by an input's position and spec
        self.forget_inputs()

    def forget_inputs(self) -> None:
        """End a call of the tower. Within one, its blocks' cu_seqlens are copied only once."""
        self._loaded: dict[tuple[int, Any], tuple[torch.Tensor, int]] = {}

    def capture(self, sizes: Sequence[int]) -> None:
        reads, guard = Reads(), ModuleGuard(self.model)
        largest_first = [(key, size) for size in reversed(sizes) for key in self.functions]  # the others then fit
        inputs = {(key, size): self._static_inputs(key, size) for key, size in largest_first}
        calls = {(key, size): partial(self._call, key, inputs[key, size]) for key, size in largest_first}
        with self._kernels():
            for call in calls.values():
                warm_up(call, self.device, reads)
            guard.snapshot()
            self.pool = torch.cuda.graph_pool_handle()
            with self._capturing():
                self._graphs = {each: (inputs[each], Graph(call, self.pool)) for each, call in calls.items()}
        if guard.has_changed():
            raise Unsupported("each call changes its attributes")
        # A kernel may read a weight without a call that torch sees.
        self.reads = AddressGuard([*reads.alive.values(), *self.model.parameters(), *self.model.buffers()])

    def start(self, key: Hashable, values: Sequence[Any], rows: int, size: int) -> Callable[[], Any]:
        """Launch the replay, up to its first graph break. The function runs the rest, and returns the output."""
        inputs, graph = self._graphs[key, size]
        self._load(self.functions[key].signature, inputs, values, rows, size)
        graph.start()
        return partial(_finish, graph, rows, size)

    def timed_call(self, size: int, replays: bool) -> Callable[[], Any]:
        rows = self._fewest_rows(size)
        examples = self._examples(rows)

        def run() -> None:
            self.forget_inputs()
            for key, values in examples.items():
                self.start(key, values, rows, size)() if replays else self._call(key, values)

        return run

    def fault_at(self, size: int) -> str:
        rows, fault = self._fewest_rows(size), ""
        for key, values in self._examples(rows).items():
            got = pytree.tensors(self.start(key, values, rows, size)())
            with self._kernels():
                wanted = pytree.tensors(self._call(key, [x.clone() if torch.is_tensor(x) else x for x in values]))
            if not all(tolerances.is_close(a, b, tolerances.HALF_KERNELS) for a, b in zip(got, wanted)):
                fault = "a replay gave another result than eager code"
            if rows < size and not all(map(torch.equal, got, self._replay_on_noise(key, values, rows, size))):
                fault = "its result depends on the padding"
        self.forget_inputs()
        return fault

    def _replay_on_noise(self, key: Hashable, values: Sequence[Any], rows: int, size: int) -> list[torch.Tensor]:
        """Replay with noise in place of the padding's zeros."""
        (inputs, graph), signature = self._graphs[key, size], self.functions[key].signature
        self._load(signature, inputs, values, rows, size)
        for static, spec in zip(inputs, signature.specs):
            if isinstance(spec, RowSpec):
                static.narrow(spec.axis, rows, size - rows).copy_(noise(spec.shape(size - rows), device=self.device))
        graph.start()
        return pytree.tensors(_finish(graph, rows, size))

    def _load(self, signature: Signature, inputs: list[Any], values: Sequence[Any], rows: int, size: int) -> None:
        """Copy a call's values into the static inputs.

        The padding is zeroed each time. A block may write to it, and FlashAttention multiplies the values just past a
        segment's end by zero, which would spread a NaN.
        """
        targets, sources, padding = [], [], []
        for index, (spec, static, value) in enumerate(zip(signature.specs, inputs, values)):
            if isinstance(spec, RowSpec):
                head, tail = static.split_with_sizes((rows, size - rows), spec.axis)
                targets.append(head)
                sources.append(value)
                padding.append(tail)
            elif isinstance(spec, CuSeqlens):
                last, last_size = self._loaded.get((index, spec), (None, 0))
                if last is not value or last_size != size:
                    static.copy_(value[-1])
                    static[: len(value)].copy_(value)
                    self._loaded[index, spec] = value, size
        torch._foreach_copy_(targets, sources)
        if rows < size:
            torch._foreach_zero_(padding)

    def _call(self, key: Hashable, values: Sequence[Any]) -> Any:
        run, signature = self.functions[key]
        return signature.call(run, values)

    def _fewest_rows(self, size: int) -> int:
        return smallest_count(self.sizes, size, below_all=size // 2)

    def _static_inputs(self, key: Hashable, size: int) -> list[Any]:
        """Return the values that a graph is captured with. The largest size has to come first."""

        def buffer(index: int, spec: Any, shape: Sequence[int]) -> torch.Tensor:
            count = torch.Size(shape).numel()
            if (index, spec) not in self._buffers:
                self._buffers[index, spec] = torch.zeros(count, dtype=spec.dtype, device=self.device)
            return self._buffers[index, spec][:count].view(shape)

        def static(index: int, spec: Any) -> Any:
            if isinstance(spec, RowSpec):
                return buffer(index, spec, spec.shape(size))
            if isinstance(spec, CuSeqlens):
                return buffer(index, spec, [spec.capacity(size)])
            return spec.holding(spec.window or size) if isinstance(spec, MaxSeqlen) else spec

        return [static(index, spec) for index, spec in enumerate(self.functions[key].signature.specs)]

    def _examples(self, rows: int) -> dict[Hashable, list[Any]]:
        """Return each function's values for a call of `rows`. Those with one signature share them."""

        def example(spec: Any) -> Any:
            if isinstance(spec, RowSpec):
                return noise(spec.shape(rows), device=self.device).to(spec.dtype)
            if isinstance(spec, CuSeqlens):
                return torch.tensor(spec.example(rows), dtype=spec.dtype, device=self.device)
            return spec.holding(spec.window or rows) if isinstance(spec, MaxSeqlen) else spec

        signatures = {function.signature for function in self.functions.values()}
        values = {signature: list(map(example, signature.specs)) for signature in signatures}
        return {key: values[function.signature] for key, function in self.functions.items()}


def _finish(graph: Graph, rows: int, size: int) -> Any:
    """Replay the rest of `graph`, and return a copy of its output without the padding."""
    graph.finish()
    outline, tensors, classes = graph.output
    if rows < size:
        tensors = [x.narrow(_axis_of_rows(x, size), 0, rows) for x in tensors]
    return pytree.unflatten(outline, [x.clone() for x in tensors], classes)


def _axis_of_rows(x: torch.Tensor, size: int) -> int:
    spec = RowSpec.of(x, size)
    if spec is None:
        raise Unsupported("it returns a tensor that has no slice for each token")
    return spec.axis
