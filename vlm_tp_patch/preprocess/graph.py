"""The graph of what a processor does to pixels. A node is a value in row-major order, and never changes.

The constructors simplify as they go. Above all, a slice of a batch is moved up to the images that were joined, so that
an item depends on its own pixels alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

Shape = tuple[int, ...]
View = tuple[Any, ...]  # a name in VIEWS, and then its arguments
ARITHMETIC = ("add", "sub", "mul", "div")


class Unrecordable(BaseException):
    """The code needs a pixel's value, or an operation that the graph lacks. A processor's `except` lets it pass."""


class Node:
    """`op` is a key of `replay.operations.OPERATIONS`, or "input". `args` are numbers, strings and tuples of those."""

    def __init__(self, op: str, inputs: Sequence[Node], args: Sequence[Any], shape: Iterable[int], dtype: torch.dtype):
        self.op, self.inputs, self.args, self.shape, self.dtype = op, tuple(inputs), tuple(args), tuple(shape), dtype
        own = frozenset(args) if op == "input" else frozenset()
        self.sources: frozenset[int] = own.union(*(node.sources for node in inputs))
        self.nbytes = math.prod(self.shape) * dtype.itemsize
        self._derived: dict[Any, Any] = {}

    def derived(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return `make()`, which is called once for each `key`."""
        return self._derived[key] if key in self._derived else self._derived.setdefault(key, make())


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """Return the nodes from the leaves to the `roots`, each after its inputs."""
    found: dict[Node, None] = {}
    for root in roots:
        _visit(root, is_leaf, found)
    return list(found)


def _visit(node: Node, is_leaf: Callable[[Node], bool], found: dict[Node, None]) -> None:
    if node not in found:
        for each in () if is_leaf(node) else node.inputs:
            _visit(each, is_leaf, found)
        found[node] = None


def source(index: int, shape: Iterable[int], dtype: torch.dtype = torch.uint8) -> Node:
    return Node("input", (), (index,), shape, dtype)


def full(shape: Iterable[int], value: float, dtype: torch.dtype) -> Node:
    return Node("full", (), (value,), shape, dtype)


def constant(values: torch.Tensor) -> Node:
    return Node("constant", (), values.flatten().tolist(), values.shape, values.dtype)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), (), x.shape, dtype)


def as_bytes(x: Node) -> Node | None:
    """Return `x` in uint8, if it has only been cast from that and moved. Each float type holds those values exactly."""
    if x.dtype == torch.uint8:
        return x
    if x.op == "full":
        return full(x.shape, int(x.args[0]), torch.uint8) if x.args[0] in range(256) else None
    inputs = [as_bytes(each) for each in x.inputs] if x.op in ("cast", "cat", *VIEWS) else [None]
    if x.dtype == torch.bool or not all(inputs):
        return None
    return inputs[0] if x.op == "cast" else Node(x.op, list(filter(None, inputs)), x.args, x.shape, torch.uint8)


def cat(parts: Iterable[Node], dim: int) -> Node:
    flat = [each for part in parts for each in (part.inputs if (part.op, part.args) == ("cat", (dim,)) else (part,))]
    flat = [part for part in flat if part.shape[dim]] or flat[:1]
    shape = _with(flat[0].shape, dim, sum(part.shape[dim] for part in flat))
    return flat[0] if len(flat) == 1 else Node("cat", flat, (dim,), shape, flat[0].dtype)


def resize(x: Node, height: int, width: int, library: str, kernel: str) -> Node:
    """Resize 8-bit pixels (..., height, width, channels) as `library` does."""
    x, shape = _before_idle_views(x), (*x.shape[:-3], height, width, x.shape[-1])
    own_shape, args = (*x.shape[:-3], *shape[-3:]), (library, kernel)
    return reshape(x.derived((args, own_shape), lambda: Node("resize", (x,), args, own_shape, x.dtype)), shape)


def _before_idle_views(x: Node) -> Node:
    """Undo a way from channels-last to channels-first and back."""
    base, views = x, list[Node]()
    while base.op in ("reshape", "permute"):
        base, views = base.inputs[0], [base, *views]
    probe = torch.empty(base.shape, device="meta")
    try:
        for each in views:
            probe = probe.view(each.shape) if each.op == "reshape" else probe.permute(each.args)
    except RuntimeError:
        return x
    return base if probe.is_contiguous() and base.shape[-3:] == x.shape[-3:] else x


def reshape(x: Node, shape: Shape) -> Node:
    x = x.inputs[0] if x.op == "reshape" else x
    if x.shape == shape:
        return x
    return full(shape, x.args[0], x.dtype) if x.op == "full" else Node("reshape", (x,), (), shape, x.dtype)


def permute(x: Node, order: Shape) -> Node:
    if x.op == "permute":
        x, order = x.inputs[0], tuple(x.args[dim] for dim in order)
    if order == tuple(sorted(order)):
        return x
    return Node("permute", (x,), order, (x.shape[dim] for dim in order), x.dtype)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(map(order.index, range(len(order))))


def expand(x: Node, shape: Shape) -> Node:
    if math.prod(x.shape) == math.prod(shape):
        return reshape(x, shape)
    return full(shape, x.args[0], x.dtype) if x.op == "full" else Node("expand", (x,), (), shape, x.dtype)


def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    shape = (*_with(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return Node("unfold", (x,), (dim, size, step), shape, x.dtype)


def narrow(x: Node, dim: int, start: int, stop: int, step: int = 1) -> Node:
    """Return x[..., start:stop:step, ...]. The bounds lie within the dimension."""
    shape = _with(x.shape, dim, len(range(start, stop, step)))
    if shape == x.shape:
        return x
    if x.op == "full" or not shape[dim]:
        return full(shape, x.args[0] if x.op == "full" else 0, x.dtype)
    moved = _narrow_inputs(x, dim, start, stop, shape) if step == 1 else None
    return moved or Node("narrow", (x,), (dim, start, stop, step), shape, x.dtype)


def _narrow_inputs(x: Node, dim: int, start: int, stop: int, shape: Shape) -> Node | None:
    """Return the slice as `x`'s operation on slices of its inputs, where that leaves work out."""
    if (x.op, x.args) == ("cat", (dim,)):
        parts, at = [], 0
        for part in x.inputs:
            if start - part.shape[dim] < at < stop:
                parts.append(narrow(part, dim, max(start - at, 0), min(stop - at, part.shape[dim])))
            at += part.shape[dim]
        return cat(parts, dim)
    if len(x.sources) < 2:
        return None
    from_the_end = len(shape) - dim
    if x.op == "reshape":
        row = math.prod(shape[dim + 1 :])
        rows = _rows(x.inputs[0], start * row, stop * row) if math.prod(shape[:dim]) == 1 else None
        return rows and reshape(rows, shape)
    if x.op == "permute":
        return permute(narrow(x.inputs[0], x.args[dim], start, stop), x.args)
    if x.op in ("cast", "cat", *ARITHMETIC) or (x.op == "resize" and from_the_end > 3):
        inputs = [
            narrow(each, len(each.shape) - from_the_end, start, stop)
            if len(each.shape) >= from_the_end and each.shape[-from_the_end] > 1
            else each
            for each in x.inputs
        ]
        return Node(x.op, inputs, x.args, shape, x.dtype)
    return None


def _rows(x: Node, start: int, stop: int) -> Node | None:
    """Return the elements start:stop of the flattened `x` in any shape, if they are a slice of it."""
    for dim in range(len(x.shape)):
        row = math.prod(x.shape[dim + 1 :])
        if start % row == stop % row == 0:
            return narrow(x, dim, start // row, stop // row)
        if (index := start // row) != (stop - 1) // row:
            break
        x, start, stop = narrow(x, dim, index, index + 1), start - index * row, stop - index * row
    return None


VIEWS: dict[str, Callable[..., Node]] = {f.__name__: f for f in (reshape, permute, expand, unfold, narrow)}  # type: ignore[attr-defined]


def read(x: Node, views: Sequence[View]) -> Node:
    """Return `x` as seen through `views`. The same views give the same node."""
    for view in views:
        x = x.derived(view, lambda x=x, view=view: VIEWS[view[0]](x, *view[1:]))  # type: ignore[misc]
    return x


def write(x: Node, views: Sequence[View], value: Node) -> Node:
    """Return `x` after `value` has been assigned to it through `views`."""
    if not views:
        return value
    name, *args = views[0]
    inner = write(read(x, views[:1]), views[1:], value)
    if name == "reshape" or (name == "expand" and inner.nbytes == x.nbytes):
        return reshape(inner, x.shape)
    if name == "permute":
        return permute(inner, inverse(args[0]))
    if name == "narrow" and args[3:] in ([], [1]):
        dim, start = args[:2]
        return cat([narrow(x, dim, 0, start), inner, narrow(x, dim, start + inner.shape[dim], x.shape[dim])], dim)
    raise Unrecordable(f"it writes through {name}")


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
