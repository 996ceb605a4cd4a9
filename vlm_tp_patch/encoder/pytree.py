"""Flattens values that hold tensors: a call's arguments, and whatever a tower returns.

torch's pytree is private, knows registered types only, and leaves reference cycles that keep GPU memory.
"""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (dict, list, tuple)):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to the tensors in its plain lists, tuples and dicts."""
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, branch) for branch in tree)
    if type(tree) is dict:
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def first(output: Any) -> Any:
    """Return a layer's main output, which some layers put first in a tuple."""
    return output[0] if isinstance(output, tuple) else output


def is_constant(leaf: Any) -> bool:
    """Tell whether a leaf is sure to hide no tensor."""
    return leaf is None or isinstance(leaf, (int, float, str))


class Flattened(NamedTuple):
    """Any value, taken apart by pickle, with its types, keys and order."""

    outline: bytes  # the value without its tensors; equal for values that differ in their tensors alone
    tensors: list[torch.Tensor]
    classes: dict[str, type]  # the outline only names them, so they need not be importable


def flatten(value: Any) -> Flattened:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Flattened(file.getvalue(), pickler.tensors, pickler.classes)


def unflatten(outline: bytes, tensors: Sequence[torch.Tensor], classes: Mapping[str, type]) -> Any:
    return _Unpickler(outline, tensors, classes).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # no references to earlier objects, which would make the bytes depend on identity
        self.tensors: list[torch.Tensor] = []
        self.classes: dict[str, type] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return len(self.tensors) - 1
        if isinstance(value, type):
            name = f"{value.__module__}.{value.__qualname__}"
            if self.classes.setdefault(name, value) is value:
                return name
        return None

    def reducer_override(self, value: Any) -> Any:
        """Keep the order of keys in a transformers output, which would pickle as a call of its constructor."""
        if not isinstance(value, dict) or not hasattr(value, "__dict__") or isinstance(value, defaultdict):
            return NotImplemented
        items = dict(value.items())
        mirrors = [name for name, attribute in vars(value).items() if name in items and items[name] is attribute]
        attributes = {name: None if name in mirrors else attribute for name, attribute in vars(value).items()}
        return _mapping, (type(value), items, attributes, mirrors)


def _mapping(kind: Any, items: dict[Any, Any], attributes: dict[str, Any], mirrors: list[str]) -> Any:
    """Rebuild a dict subclass without its constructor. `mirrors` are the attributes that repeat an item."""
    mapping, base = kind.__new__(kind), OrderedDict if issubclass(kind, OrderedDict) else dict
    for key, item in items.items():
        base.__setitem__(mapping, key, item)
    vars(mapping).update(attributes, **{name: items[name] for name in mirrors})
    return mapping


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[torch.Tensor], classes: Mapping[str, type]) -> None:
        super().__init__(io.BytesIO(outline))
        self.tensors, self.classes = tensors, classes

    def persistent_load(self, key: Any) -> Any:
        return self.tensors[key] if isinstance(key, int) else self.classes[key]
