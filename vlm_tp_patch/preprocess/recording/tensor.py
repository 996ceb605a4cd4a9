"""A tensor that has the shape, dtype and strides of the CPU tensor that it stands for, and a graph for its values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import graph
from ..graph import Node, Unrecordable, View
from ..replay import host, program


class Pixels(NamedTuple):
    """What a graph is computed from. While it is recorded there is nothing."""

    request: object  # two requests may share a graph, and so their tensors are never combined in one
    known: Mapping[Node, Any] = {}
    sources: Sequence[host.Source] = ()


class Storage:
    """What a tensor and its views share. Once something has needed its values, `real` has them instead of `node`."""

    def __init__(self, node: Node, pixels: Pixels, meta: torch.Tensor) -> None:
        self.node, self.pixels, self.meta = node, pixels, meta
        self.real: torch.Tensor | None = None


class Deferred(torch.Tensor):
    """Operations on it extend the graph. Any other use computes it on the host, or raises Unrecordable if it can't."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    shared: Storage
    meta: torch.Tensor
    views: tuple[View, ...]  # that lead from the storage to this tensor
    reduce: Callable[[], Any] | None = None

    def __new__(cls, shared: Storage, meta: torch.Tensor, views: tuple[View, ...] = ()) -> Deferred:
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.shared, self.meta, self.views = shared, meta, views
        return self

    @classmethod
    def of(cls, node: Node, pixels: Pixels, meta: torch.Tensor | None = None) -> Deferred:
        meta = torch.empty(node.shape, dtype=node.dtype, device="meta") if meta is None else meta
        return cls(Storage(node, pixels, meta), meta)

    @property
    def node(self) -> Node:
        return graph.read(self.shared.node, self.views)

    def assign(self, value: Node) -> None:
        self.shared.node = graph.write(self.shared.node, self.views, value)

    def computed(self) -> torch.Tensor:
        """Return the plain tensor. It shares its memory with those of the other views."""
        shared = self.shared
        if shared.real is None:
            values = host.compute([shared.node], shared.pixels.known, shared.pixels.sources)[0]
            with torch.inference_mode(False):
                shared.real = torch.empty_like(shared.meta, device="cpu").copy_(values)
        return shared.real.as_strided(self.meta.shape, self.meta.stride(), self.meta.storage_offset())

    def inputs(self) -> dict[Node, torch.Tensor] | None:
        """Return the values that this is replayed from, if it is an item whose work on the host is done."""
        pixels = self.shared.pixels
        if self.shared.real is not None or pixels.sources:
            return None
        nodes = graph.in_order([self.node], pixels.known.__contains__)
        return {node: pixels.known[node] for node in nodes if node in pixels.known}

    def packed(self) -> tuple[str, list[torch.Tensor]] | None:
        """Return such an item's program and inputs."""
        known = self.inputs()
        return None if known is None else (program.dumps(self.node, list(known)), list(known.values()))

    def pickled_as(self, reduce: Callable[[], Any]) -> Deferred:
        """Return an alias that is pickled as `reduce()` says."""
        alias = Deferred(self.shared, self.meta, self.views)
        alias.reduce = reduce
        return alias

    def squeeze_(self, *dim: Any) -> Deferred:  # type: ignore[override]
        return self._become(self.squeeze(*dim))

    def unsqueeze_(self, dim: int) -> Deferred:
        return self._become(self.unsqueeze(dim))

    def _become(self, view: torch.Tensor) -> Deferred:
        meta = self.meta.as_strided(view.shape, view.stride(), view.storage_offset())
        self.data = Deferred(self.shared, meta)
        self.meta, self.views = meta, (*self.views, ("reshape", tuple(view.shape)))
        return self

    def numpy(self, **options: Any) -> Any:
        try:
            return self.computed().numpy(**options)
        except Unrecordable:
            return DeferredArray(self.node, self.shared.pixels)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from .aten import record  # which builds on this class

        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # only in inference mode
            return result
        try:
            return record(op, args, kwargs)
        except Unrecordable:
            if torch.Tag.inplace_view in op.tags:
                raise
            try:
                real_args, real_kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
            except Unrecordable:
                raise Unrecordable(f"it uses {op} on pixels") from None
        result = op(*real_args, **real_kwargs)
        given = zip(tree_leaves((args, kwargs)), tree_leaves((real_args, real_kwargs)))
        return next((own for own, real in given if real is result and op._schema.is_mutable), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.reduce:
            return self.reduce()
        packed = self.packed()
        return (unpack, packed) if packed else self.computed().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"


class DeferredArray:
    """Stands for a numpy array, in a processor that only reads its shape, or makes Pillow images of its frames."""

    def __init__(self, node: Node, pixels: Pixels) -> None:
        self.node, self.pixels, self.shape, self.ndim = node, pixels, node.shape, len(node.shape)
        self.is_rgb = node.shape[2:] == (3,) and node.dtype == torch.uint8

    def __iter__(self) -> Iterator[DeferredArray]:
        rows = (graph.narrow(self.node, 0, index, index + 1) for index in range(self.shape[0]))
        return (DeferredArray(graph.reshape(row, self.shape[1:]), self.pixels) for row in rows)

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable("it reads the pixels as a numpy array")


def unpack(text: str, inputs: Sequence[torch.Tensor]) -> Deferred:
    """Undo `Deferred.packed`."""
    root, leaves = program.loads(text)
    return Deferred.of(root, Pixels(object(), dict(zip(leaves, inputs))))


def _on_real_values(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.computed(), name)(*args, **kwargs)


for _name in "tolist", "data_ptr", "__array__", "__dlpack__", "share_memory_":  # these bypass the dispatcher
    setattr(Deferred, _name, _on_real_values(_name))
