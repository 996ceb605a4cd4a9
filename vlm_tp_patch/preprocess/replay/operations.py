"""The fixed list of operations that a graph can hold, and how they run on any device.

Each one gives the same bits on a CPU and a GPU: it moves values, or is one rounded operation in float32. A scalar is a
tensor too, since on a GPU torch would divide by a number through its reciprocal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..graph import Node, in_order

VIEWS = ("permute", "expand", "unfold", "narrow")
OPERATIONS: dict[str, Any] = {  # each takes the node and its inputs
    "reshape": lambda node, x: x.reshape(node.shape),
    "permute": lambda node, x: x.permute(node.args),
    "expand": lambda node, x: x.expand(node.shape),
    "unfold": lambda node, x: x.unfold(*node.args),
    "narrow": lambda node, x: x[(*[slice(None)] * node.args[0], slice(*node.args[1:]))],
    "flip": lambda node, x: x.flip(node.args),
    "pad": lambda node, x: torch.constant_pad_nd(x, node.args[1:], node.args[0]),
    "cat": lambda node, *parts: torch.cat(parts, node.args[0]),
    "cast": lambda node, x: x.to(node.dtype),
    "add": lambda node, a, b: a + b,
    "sub": lambda node, a, b: a - b,
    "mul": lambda node, a, b: a * b,
    "div": lambda node, a, b: a / b,
}
NAMES = {*OPERATIONS, "input", "full", "constant", "resize"}
_DTYPES = torch.uint8, torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32
DTYPES = {str(dtype): dtype for dtype in _DTYPES}


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _schedule(roots: Sequence[Node], known: Container[Node]) -> Iterator[tuple[Node, set[Node]]]:
    """Yield each node that has to be computed, in order, with the inputs that are not needed after it."""
    steps = [node for node in in_order(roots, known.__contains__) if node not in known]
    uses = Counter([*roots, *(each for node in steps for each in node.inputs)])
    for node in steps:
        for each in node.inputs:
            uses[each] -= 1
        yield node, {each for each in node.inputs if not uses[each]}


def evaluate(
    roots: Sequence[Node], known: Mapping[Node, Any], device: torch.device, resize: Callable[[Node, Any], Any]
) -> list[Any]:
    """Compute `roots` from the `known` values, and free each other value after its last use."""
    values = dict(known)
    for node, freed in _schedule(roots, known):
        values[node] = _compute(node, [values[each] for each in node.inputs], device, resize)
        for each in freed:
            del values[each]
    return [values[root] for root in roots]


def _compute(node: Node, inputs: Sequence[Any], device: torch.device, resize: Callable[[Node, Any], Any]) -> Any:
    if node.op == "resize":
        return resize(node, *inputs)
    if node.op == "full":
        return torch.full(node.shape, node.args[0], dtype=node.dtype, device=device)
    if node.op == "constant":
        return node.derived(device, lambda: upload(torch.tensor(node.args, dtype=node.dtype).view(node.shape), device))
    return OPERATIONS[node.op](node, *inputs)


def peak_bytes(root: Node, leaves: Sequence[Node]) -> int:
    """Return an upper bound of the memory that `evaluate` holds at once, with the leaves and a contiguous result."""
    owners: dict[Node, set[Node]] = {leaf: set() for leaf in leaves}  # of the memory that a live value may refer to
    peak = 0
    for node, freed in _schedule([root], set(leaves)):
        viewed = owners[node.inputs[0]] if node.op in (*VIEWS, "reshape") else set()
        owners[node] = viewed if node.op in VIEWS else {node, *viewed}
        scratch = _resize_scratch(node) if node.op == "resize" else root.nbytes * (node is root)
        peak = max(peak, scratch + sum(each.nbytes for each in set().union(*owners.values())))
        for each in freed:
            del owners[each]
    return peak + sum(leaf.nbytes for leaf in leaves)


def _resize_scratch(node: Node) -> int:
    """Return the bytes of a contiguous input and of the first pass's result."""
    x = node.inputs[0]
    return x.nbytes + max(x.nbytes // x.shape[axis] * node.shape[axis] for axis in (-3, -2))
