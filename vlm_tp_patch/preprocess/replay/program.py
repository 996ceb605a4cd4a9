"""An item's graph as JSON: a list of steps from the fixed list of operations, each of which names earlier ones."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

from ..graph import Node, in_order
from .operations import DTYPES, NAMES


def dumps(root: Node, leaves: Sequence[Node]) -> str:
    """Write the graph from `leaves`, which become its inputs, to `root`. Steps that are alike are written once."""

    def make() -> str:
        steps: dict[str, int] = {}
        index: dict[Node, int] = {}
        for node in in_order([root], leaves.__contains__):
            work: Any = (node.op, [index[each] for each in node.inputs], node.args) if node not in leaves else None
            step = json.dumps([*(work or ("input", [], [leaves.index(node)])), node.shape, str(node.dtype)])
            index[node] = steps.setdefault(step, len(steps))
        return f"[{','.join(steps)}]"

    return root.derived(("program", *leaves), make)


@functools.lru_cache(512)
def loads(text: str) -> tuple[Node, tuple[Node, ...]]:
    """Return the root and the inputs."""
    nodes: list[Node] = []
    for op, inputs, args, shape, dtype in json.loads(text):
        if op not in NAMES:
            raise ValueError(f"{op!r} is not an operation on pixels")
        nodes.append(Node(op, [nodes[index] for index in inputs], args, shape, DTYPES[dtype]))
    return nodes[-1], tuple(sorted((node for node in nodes if node.op == "input"), key=lambda node: node.args))
