"""Nested tuples, lists and dicts of tensors.

torch's own version is private, and leaves reference cycles that keep GPU memory until Python collects them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (dict, list, tuple)):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


def apply(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with `function` applied to each leaf."""
    if isinstance(tree, dict):
        items = {key: apply(function, branch) for key, branch in tree.items()}
        return items if type(tree) is dict else type(tree)(**items)  # such as a transformers ModelOutput
    if isinstance(tree, (list, tuple)):
        branches = [apply(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)


def on_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return apply(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, tree)


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return apply(lambda _: next(remaining), tree)


def is_constant(leaf: Any) -> bool:
    """Whether a leaf is sure to hide no tensor."""
    return leaf is None or isinstance(leaf, (int, float, str))
