"""Traces the tensors of a call, to find what equal outputs in one validation can't rule out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .. import pytree

READ_BACKS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
}
FIRST_ARGUMENT_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # the others lend a type or a shape


class Reads(TorchFunctionMode):
    """Finds the tensors that a call reads and that outlive it: weights, buffers and whatever a cache holds."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.alive.update({id(x): x for x in pytree.tensors((args, kwargs))})
        return func(*args, **(kwargs or {}))


class PixelFlow(TorchFunctionMode):
    """Tracks which tensors are computed from `pixels`."""

    def __init__(self, pixels: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._reached = WeakIdKeyDictionary()
        self.steers_python = False  # a value made from them left its tensor, so other pixels may take another branch
        self._mark(pixels)

    def reaches(self, tensor: torch.Tensor) -> bool:
        return tensor in self._reached or (tensor._base is not None and tensor._base in self._reached)

    def _mark(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:  # with its base, since a write to a view shows in every other view
            self._reached[tensor if tensor._base is None else tensor._base] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name.endswith("_like") or name.startswith("new_"):
            sources = (args[1:], kwargs)
        else:
            sources = args[:1] if name in FIRST_ARGUMENT_ONLY else (args, kwargs)
        if any(map(self.reaches, pytree.tensors(sources))):
            self.steers_python |= name in READ_BACKS
            if name == "__setitem__":
                self._mark(args[:1])
            elif name != "broadcast_tensors":  # its results are views, each of its own input
                self._mark(pytree.tensors(result))
        return result
