"""Runs a processor once on pixels without values, and gives its outputs for any pixels of the same sizes."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import graph
from ..graph import Node
from ..replay import cut, host
from ..replay.operations import DTYPES
from ..threads import Threads
from .tensor import Deferred, Pixels, Storage

FACTORIES = {torch.zeros: 0, torch.empty: 0, torch.ones: 1}
MIN_CANVAS = 1 << 14  # elements


class DeferCanvases(TorchFunctionMode):
    """Defers the large tensors that a processor makes, since it may write its pixels into them."""

    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self._pixels = pixels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and kwargs.keys() <= {"dtype", "device"} and str(kwargs.get("device") or "cpu") == "cpu":
            meta = func(*args, dtype=kwargs.get("dtype"), device="meta")
            if meta.numel() >= MIN_CANVAS and meta.dim() > 2 and str(meta.dtype) in DTYPES:
                return Deferred.of(graph.full(meta.shape, FACTORIES[func], meta.dtype), self._pixels)
        return func(*args, **kwargs)


class Plan:
    """A processor's `outputs`, with deferred tensors among them. `items` are the parts of those that will be sent."""

    def __init__(self, outputs: Any, items: Iterable[Deferred], room: int) -> None:
        self._outputs = outputs
        by_sources: dict[frozenset[int], list[Node]] = {}
        for node in dict.fromkeys(node for item in items for node in cut.leaves(item.node, room)):
            by_sources.setdefault(node.sources, []).append(node)
        self._on_host = list(by_sources.values())
        sizes: list[int] = []
        map_tensors(outputs, lambda x: sizes.append(_held_bytes(x)))
        self.nbytes = sum(sizes)

    def outputs(self, sources: Sequence[host.Source], threads: Threads) -> Any:
        """Do the host's part of the work on `sources`, and return the outputs for them."""
        known: dict[Node, torch.Tensor] = {}

        def work(part: slice) -> None:
            for nodes in self._on_host[part]:
                known.update(zip(nodes, host.compute(nodes, {}, sources, threads)))

        threads.divide(len(self._on_host), len(self._on_host), work)
        pixels, storages = Pixels(object(), known, sources), dict[Storage, Storage]()

        def bind(x: torch.Tensor) -> torch.Tensor:
            if not isinstance(x, Deferred):
                return x.clone()
            if x.shared.real is not None:
                return x.computed().clone()
            shared = storages.setdefault(x.shared, Storage(x.shared.node, pixels, x.shared.meta))
            return Deferred(shared, x.meta, x.views)

        return map_tensors(self._outputs, bind)


def detach_item(x: Deferred, room: int) -> torch.Tensor:
    """Return `x` with only the values that it is replayed from, or as a plain tensor if nothing is left to replay."""
    if x.shared.real is not None:
        return x.computed()
    root, pixels = x.node, x.shared.pixels
    leaves = cut.leaves(root, room)
    known = dict(zip(leaves, host.compute(leaves, pixels.known, pixels.sources)))
    return known[root] if root in known else Deferred.of(root, Pixels(pixels.request, known))


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Return a deep copy of `value`, with `function` applied to its tensors."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(each, function) for each in value)
    if type(value) is dict or isinstance(value, UserDict):
        return type(value)({key: map_tensors(each, function) for key, each in value.items()})
    return copy.deepcopy(value)


def _held_bytes(x: torch.Tensor) -> int:
    """Return about what a plan holds for `x`."""
    if not isinstance(x, Deferred) or x.shared.real is not None:
        return x.nbytes
    return 2048 * len(graph.in_order([x.shared.node], _never))


def _never(node: Node) -> bool:
    return False
