"""Checks that features are "the same result" as stock's: no further from float32 than 1.5 times stock's, or 1e-5."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..overrides import Override, overridden
from . import tolerances

HALF = (torch.float16, torch.bfloat16)


def is_same_result(got: torch.Tensor, stock: torch.Tensor, exact: torch.Tensor) -> bool:
    """Compare `got` with `stock`. `exact` is stock's result in float32: for a float32 model, `stock` itself."""
    if got.shape != stock.shape or got.dtype != stock.dtype:
        return False
    allowed = tolerances.HALF_PRECISION_RATIO * float((stock.float() - exact.float()).norm())
    return tolerances.is_close(got.float(), exact.float(), tolerances.TOWER, absolute=allowed)


def in_float32(run: Callable[[], torch.Tensor], towers: Iterable[nn.Module], stock: torch.Tensor) -> torch.Tensor:
    """Repeat `run`, which has just returned `stock`, in float32. The towers' weights are cast one at a time."""
    modules = [module for tower in towers for module in tower.modules()]
    if not any(param.dtype in HALF for module in modules for param in module.parameters(recurse=False)):
        return stock
    # A layer may cast what it caches to its input's dtype.
    tables: list[Any] = [table for module in modules for table in (vars(module), module._buffers)]
    kept = [Override(table, name, value) for table in tables for name, value in table.items()]
    with overridden(kept), _Upcast():
        return run()


class _Upcast(TorchDispatchMode):
    """Runs each operator in float32. Attention kernels that have no float32 version stay in half precision."""

    half = torch.bfloat16

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view and op.overloadpacket is not torch.ops.aten.to:
            return op(*args, **kwargs)
        names = [arg.name for arg in op._schema.arguments]
        written = {arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write}

        def call(cast: Callable[[Any], Any]) -> Any:
            positional = [value if name in written else tree_map(cast, value) for name, value in zip(names, args)]
            named = {name: value if name in written else tree_map(cast, value) for name, value in kwargs.items()}
            return op(*positional, **named)

        try:
            return call(self._up)
        except (RuntimeError, AssertionError, ValueError):
            if op.namespace == "aten" or not any(name in op.name() for name in ("attn", "attention", "flash")):
                raise
        return tree_map(self._up, call(self._down))

    def _up(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in HALF:
            self.half = value.dtype
            return value.float()
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    def _down(self, value: Any) -> Any:
        """Cast queries, keys and values back to half precision. They have at least three axes; scales have fewer."""
        is_cast = isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.dim() >= 3
        return value.to(self.half) if is_cast else value
