"""Translates torch's operations on deferred tensors into the graph's. Whatever is not here raises Unrecordable."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import graph
from ..graph import Node, Unrecordable, View
from ..replay.operations import DTYPES
from ..replay.resize_weights import TORCH
from .tensor import Deferred, Pixels

MAX_CONSTANT = 1024  # elements of a plain tensor that may become a part of the graph
RESHAPES = "view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"
FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
PLAIN_OPTIONS = {"device": torch.device("cpu"), "layout": torch.strided, "alpha": 1}


def record(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of `op`, as deferred tensors."""
    name, x = op.overloadpacket.__name__, args[0]
    pixels = _pixels(each for each in tree_leaves((args, kwargs)) if isinstance(each, Deferred))
    options = (
        {key: value for key, value in kwargs.items() if value and value != PLAIN_OPTIONS.get(key)}
        if "out" not in kwargs
        else {}
    )
    _require(options.keys() <= {"dtype", "memory_format", "non_blocking"})
    if "out" in kwargs:
        _require(name in ("cat", "stack"))
        return _assign(kwargs["out"], _joined(name, kwargs["out"].dtype, *args), may_expand=False)
    if name in ("split", "split_with_sizes", "unbind"):
        return _parts(name, *args)
    if op.is_view or name == "_unsafe_view":
        meta = op(x.meta, *args[1:], **options)
        _require(meta.dtype == x.dtype)
        return Deferred(x.shared, meta, (*x.views, *_views(name, x, meta, args[1:])))
    if name in ("copy_", "fill_", "zero_"):
        return _assign(x, _cast(_node((*args, 0)[1], x.dtype), x.dtype))
    if name.removesuffix("_") in graph.ARITHMETIC:
        _require(len(args) == 2)
        result = _arithmetic(name.removesuffix("_"), pixels, *args)
        return _assign(x, result.node, may_expand=False) if name.endswith("_") else result
    if name in ("index", "index_select"):
        return Deferred.of(_selected(*args), pixels)
    _require(isinstance(x, Deferred) or name in ("cat", "stack"))
    meta_args = tree_map_only(
        torch.Tensor, lambda each: each.meta if isinstance(each, Deferred) else each.to("meta"), args
    )
    make = _MAKERS.get(re.sub(r"^new_|_like$|(?<=_upsample).*(?=_aa)", "", name))
    _require(make is not None)
    meta = op(*meta_args, **options)
    _require(str(meta.dtype) in DTYPES)
    return Deferred.of(make(name, meta, *args), pixels, meta)  # type: ignore[misc]


def _require(condition: bool) -> None:
    if not condition:
        raise Unrecordable


def _pixels(tensors: Any) -> Pixels:
    storages = [each.shared for each in tensors]
    first, *others = {id(each.pixels): each.pixels for each in storages}.values()
    _require(all(each.real is None for each in storages) and all(each.request is first.request for each in others))
    if not others:
        return first
    known = {node: value for each in (first, *others) for node, value in each.known.items()}
    return Pixels(first.request, known, max((each.sources for each in (first, *others)), key=len))


def _node(value: Any, dtype: torch.dtype) -> Node:
    """Return the node of a tensor, or of a number in `dtype`."""
    if isinstance(value, Deferred):
        return value.node
    values = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=dtype)
    values = values.to(dtype) if values.dtype == torch.float64 else values
    _require(values.is_cpu and values.numel() <= MAX_CONSTANT and str(values.dtype) in DTYPES)
    return graph.full(values.shape, values.item(), values.dtype) if values.numel() == 1 else graph.constant(values)


def _cast(x: Node, dtype: torch.dtype) -> Node:
    """Devices differ in how they turn a float that is out of range into an integer."""
    if dtype.is_floating_point or not x.dtype.is_floating_point:
        return graph.cast(x, dtype)
    if (exact := graph.as_bytes(x)) is None:
        raise Unrecordable
    return graph.cast(exact, dtype)


def _assign(x: Any, value: Node, may_expand: bool = True) -> Deferred:
    _require(isinstance(x, Deferred) and value.dtype == x.dtype)
    shape = tuple(x.shape)
    _require(value.shape == shape or (may_expand and torch.broadcast_shapes(value.shape, shape) == shape))
    x.assign(graph.expand(value, shape))
    return x


def _views(name: str, x: Deferred, meta: torch.Tensor, args: Sequence[Any]) -> list[View]:
    shape, dims = tuple(meta.shape), range(x.dim())
    if name in RESHAPES:
        return [("reshape", shape)]
    if name == "expand":
        return [("expand", shape)]
    if name == "permute":
        return [("permute", tuple(dims[dim] for dim in args[0]))]
    if name == "transpose":
        a, b = (dims[dim] for dim in args)
        return [("permute", tuple({a: b, b: a}.get(dim, dim) for dim in dims))]
    if name == "unfold":
        return [("unfold", dims[args[0]], *args[1:])]
    if name == "slice":
        dim = dims[args[0]] if args else 0
        return [("narrow", dim, *slice(*(*args[1:], None, None)[:3]).indices(x.shape[dim]))]
    if name == "select":
        index = range(x.shape[args[0]])[args[1]]
        return [("narrow", dims[args[0]], index, index + 1), ("reshape", shape)]
    # torchvision changes the stride of a batch of one, which moves no value.
    moves = any(size > 1 and old != new for size, old, new in zip(shape, x.stride(), meta.stride()))
    _require(name == "as_strided" and (shape, meta.storage_offset()) == (x.shape, x.storage_offset()) and not moves)
    return []


def _parts(name: str, x: Deferred, *args: Any) -> list[Deferred]:
    metas = getattr(torch.ops.aten, name)(x.meta, *args)
    dim, at, parts = range(x.dim())[(*args, 0)[name != "unbind"]], 0, []
    for meta in metas:
        size = 1 if name == "unbind" else meta.shape[dim]
        parts.append(
            Deferred(x.shared, meta, (*x.views, ("narrow", dim, at, at + size), ("reshape", tuple(meta.shape))))
        )
        at += size
    return parts


def _arithmetic(name: str, pixels: Pixels, a: Any, b: Any) -> Deferred:
    """Only in float32, and only where the result has the shape of the first operand."""
    _require(isinstance(a, Deferred))
    dtype = torch.result_type(a.meta, b.meta if isinstance(b, Deferred) else b)
    dtype = torch.get_default_dtype() if name == "div" and not dtype.is_floating_point else dtype
    inputs = [graph.cast(_node(each, dtype), dtype) for each in (a, b)] if dtype == torch.float32 else []
    _require(bool(inputs) and len(inputs[1].shape) <= a.dim())
    _require(all(size in (1, whole) for size, whole in zip(inputs[1].shape[::-1], a.shape[::-1])))
    return Deferred.of(Node(name, inputs, (), a.shape, dtype), pixels, torch.empty_like(a.meta, dtype=dtype))


def _joined(name: str, dtype: torch.dtype, parts: Sequence[Any], dim: int = 0) -> Node:
    nodes = [_cast(_node(part, dtype), dtype) for part in parts]
    dim = range(len(nodes[0].shape) + (name == "stack"))[dim]
    if name == "stack":
        nodes = [graph.reshape(node, (*node.shape[:dim], 1, *node.shape[dim:])) for node in nodes]
    _require(len({(len(node.shape), node.shape[:dim], node.shape[dim + 1 :]) for node in nodes}) == 1)
    return graph.cat(nodes, dim)


def _selected(x: Any, *args: Any) -> Node:
    """Return some of a video's frames."""
    dim, indices = args if len(args) == 2 else (len(args[0]) - 1, args[0][-1])
    _require(isinstance(x, Deferred) and type(indices) is torch.Tensor and dim == 0)
    _require(indices.dim() == 1 and indices.dtype in (torch.int32, torch.int64) and 0 < len(indices) <= MAX_CONSTANT)
    _require(bool(0 <= indices.min() and indices.max() < len(x)))
    return graph.cat([graph.narrow(x.node, 0, index, index + 1) for index in indices.tolist()], 0)


def _resized(name: str, meta: torch.Tensor, x: Deferred, size: Sequence[int], *others: Any) -> Node:
    _require(x.dtype == torch.uint8 and x.shape[1] == 3 and not any(others))
    kernel = name.removeprefix("_upsample_").removesuffix("2d_aa")
    resized = graph.resize(graph.read(x.node, [("permute", (0, 2, 3, 1))]), size[0], size[1], TORCH, kernel)
    return graph.permute(resized, (0, 3, 1, 2))


def _repeated(name: str, meta: torch.Tensor, x: Deferred, counts: Sequence[int]) -> Node:
    sizes = (1,) * (len(counts) - x.dim()) + tuple(x.shape)
    spaced = graph.reshape(x.node, tuple(each for size in sizes for each in (1, size)))
    return graph.reshape(
        graph.expand(spaced, tuple(each for pair in zip(counts, sizes) for each in pair)), tuple(meta.shape)
    )


def _filled(name: str, meta: torch.Tensor, *args: Any) -> Node:
    value = FILLS[re.sub("^new_|_like$", "", name)]
    return graph.expand(_node(args[-1] if value is None else value, meta.dtype), tuple(meta.shape))


# Each takes the operation's name, its result on the meta device, and its arguments.
_MAKERS: dict[str, Any] = {
    **dict.fromkeys(FILLS, _filled),
    **dict.fromkeys(("cat", "stack"), lambda name, meta, *args: _joined(name, meta.dtype, *args)),
    **dict.fromkeys(("clone", "_to_copy"), lambda name, meta, x: _cast(x.node, meta.dtype)),
    "flip": lambda name, meta, x, dims: Node("flip", (x.node,), dims, x.shape, x.dtype),
    "constant_pad_nd": lambda name, meta, x, pads, value=0: Node("pad", (x.node,), (value, *pads), meta.shape, x.dtype),
    "repeat": _repeated,
    "_upsample_aa": _resized,
}
