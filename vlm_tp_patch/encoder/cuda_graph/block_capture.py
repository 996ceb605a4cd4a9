"""Tries a stack's blocks, finds the sizes at which graphs are faster, and captures those."""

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
from .block_signature import Form, Passed, Rows
from .piecewise import Gaps, Replay
from .tower_capture import no_waiting

TRIAL_TOKENS = 307  # a prime, so that no window divides it
MOST_TIME = 1.0  # of the eager block's; in a tie, graphs leave the host free to launch what follows
REPEATS = 8
LINK_LAUNCHES = 4  # of two copies each: about what an all-reduce over NVLink costs the host and the GPU


def _without_peers(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Attention runs. An all-reduce, which takes one tensor, leaves it as it is."""
    return args[0] if len(args) == 1 and not kwargs else function(*args, **kwargs)


def _as_long_as_with_peers(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """While the GPU is busy with an all-reduce, the host catches up. Then graphs save less, and still cost copies."""
    for _ in range(LINK_LAUNCHES * (len(args) == 1 and not kwargs)):
        torch.cat(args * 2)
    return _without_peers(function, *args, **kwargs)


class Capture:
    def __init__(self, forms: dict[nn.Module, Form], gaps: Gaps, device: torch.device) -> None:
        self.forms, self.gaps, self.device = forms, gaps, device
        self.reads = Reads()  # the caller has to keep them alive
        self._static: dict[tuple[int, Rows], torch.Tensor] = {}  # all blocks and sizes share an input's memory
        self._first, self._form = next(iter(forms.items()))
        self._stream = torch.cuda.Stream(device)

    def run(self) -> dict[nn.Module, dict[int, Replay]]:
        """Each block's replays by size. Empty if none is faster."""
        if not self._form.sizes:
            return {}
        with randomness.left_as_found(self.device):
            pool = torch.cuda.graph_pool_handle()
            tried = [self._try(block, form, pool) for block, form in self.forms.items()]  # a pool ends with its graphs
            del tried
            largest = next(filter(self._is_faster, reversed(self._form.sizes)), 0)
            self._static.clear()
            replays: dict[nn.Module, dict[int, Replay]] = {block: {} for block in self.forms if largest}
            pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self.device)  # a new one, so that cuBLAS's workspace lies in that pool
            for size in reversed(self._form.sizes):  # the smaller ones fit in the largest's memory
                if size <= largest:
                    self._rehearse(self._first, self._form, self._values(self._form, size))
                    with self._on_own_stream():
                        for block, form in self.forms.items():
                            replays[block][size] = self._record(block, form, size, pool)
        return replays

    def _try(self, block: nn.Module, form: Form, pool: Any) -> Replay:
        count = TRIAL_TOKENS if form.is_packed else 1
        values, size = self._values(form, count), form.size_for(count)
        wanted = self._rehearse(block, form, [x.clone() if torch.is_tensor(x) else x for x in values])
        self._rehearse(block, form, self._values(form, size))
        with self._on_own_stream():
            replay = self._record(block, form, size, pool)
        for static in self._static.values():
            static.fill_(torch.nan)
        for got, want in zip(pytree.tensors(replay(values, count, _without_peers)), pytree.tensors(wanted)):
            # Another size gets other kernels. A read of the padding shows as NaN.
            if not (want.isfinite().all() and tolerances.is_close(got.float(), want.float(), tolerances.HALF_KERNELS)):
                raise Unsupported("a block's tokens affect each other outside its attention")
        return replay

    def _is_faster(self, size: int) -> bool:
        """At the smallest call that this size would serve."""
        count = max((own for own in self._form.sizes if own < size), default=0) + 1
        values = self._values(self._form, count)
        self._rehearse(self._first, self._form, self._values(self._form, size))
        with self._on_own_stream():
            replay = self._record(self._first, self._form, size, torch.cuda.graph_pool_handle())
        with self.gaps(_as_long_as_with_peers, self._form.is_packed):
            eager = _seconds(lambda: self._form.call(_forward(self._first), values))
        return _seconds(lambda: replay(values, count, _as_long_as_with_peers)) <= MOST_TIME * eager

    def _rehearse(self, block: nn.Module, form: Form, values: Sequence[Any]) -> Any:
        """Eagerly, to load kernels and fill caches, and to refuse what a replay would not repeat."""
        random = randomness.RandomState(self.device)
        with self.gaps(_without_peers, form.is_packed):
            output = form.call(_forward(block), values)
            with no_waiting(), self.reads:
                form.call(_forward(block), [x.clone() if torch.is_tensor(x) else x for x in values])
        if random.has_moved():
            raise Unsupported("a block draws random numbers")
        return output

    def _record(self, block: nn.Module, form: Form, size: int, pool: Any) -> Replay:
        inputs = [self._input(i, own, size) if isinstance(own, Rows) else own for i, own in enumerate(form.values)]
        return Replay(_forward(block), form, inputs, self.gaps, pool)

    def _input(self, index: int, rows: Rows, size: int) -> torch.Tensor:
        held = self._static.get((index, rows))
        if held is None or held.shape[rows.axis] < size:
            held = self._static[index, rows] = torch.zeros(rows.shape(size), dtype=rows.dtype, device=self.device)
        return held.view(-1)[: torch.Size(rows.shape(size)).numel()].view(rows.shape(size))

    def _values(self, form: Form, count: int) -> list[Any]:
        def example(own: Any) -> Any:
            if isinstance(own, Rows):
                return noise(own.shape(count), own.dtype, self.device)
            return own.example(count) if isinstance(own, Passed) else own

        return list(map(example, form.values))

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()


def _forward(block: nn.Module) -> Callable[..., Any]:
    return partial(type(block).forward, block)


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
