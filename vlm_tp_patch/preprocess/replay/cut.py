"""Decides where an item's graph passes from the host to the GPU."""

from __future__ import annotations

from collections.abc import Callable

from ..graph import Node, in_order
from . import device


def leaves(root: Node, room: int) -> tuple[Node, ...]:
    """Return the values that the host computes and sends. With `(root,)`, nothing is left for the GPU.

    The cut is the earliest at which no more bytes travel than stock sends, and the rest fits in `room` bytes: at the
    source, after the first resizes, or after the last.
    """

    def choose() -> tuple[Node, ...]:
        for is_leaf in _CUTS if len(root.sources) < 2 else ():
            nodes = in_order([root], is_leaf)
            sent = tuple(filter(is_leaf, nodes))
            if (
                sum(node.nbytes for node in sent) <= root.nbytes
                and device.fits(root, sent, room)
                and all(device.can_resize(node) for node in nodes if node.op == "resize" and node not in sent)
            ):
                return sent
        return (root,)

    return root.derived(("leaves", room), choose)


def _is_input(node: Node) -> bool:
    return node.op == "input"


def _is_first_resize(node: Node) -> bool:
    return node.op == "resize" and not any(each.op == "resize" for each in in_order(node.inputs, _is_input))


_CUTS: tuple[Callable[[Node], bool], ...] = (
    _is_input,
    lambda node: _is_input(node) or _is_first_resize(node),
    lambda node: node.op in ("input", "resize"),
)
