"""Lets the Transformers backend take a checkpoint's fused projections apart for a tower that it did not build.

The backend cuts a stored `qkv` into q, k and v by what its own linear layers say about their sizes, and gives any
other layer the uncut bias. So while it converts, it is shown an empty layer of its own for each of a tower's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import nn

from ...encoder.strategies.tensor_parallel.linear import ColumnLinear, RowLinear
from ...patching.edits import Edits
from ..weights import layout

CONVERT = "_apply_conversion_mapping"


def apply(backend_class: type, edits: Edits) -> None:
    if hasattr(backend_class, CONVERT):
        edits.wrap(backend_class, CONVERT, _convert)


def _convert(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    if layout.is_changed(backend):
        # The view lives as long as the model, because vLLM caches what it learns of a model under its id().
        backend = vars(backend).setdefault("_vlm_tp_view", _WithVllmLinears(backend))
    return original(backend, *args, **kwargs)


class _WithVllmLinears(wrapt.ObjectProxy):
    def get_submodule(self, name: str) -> nn.Module:
        from vllm.model_executor.layers.linear import ReplicatedLinear

        layer = self.__wrapped__.get_submodule(name)
        if not isinstance(layer, (nn.Linear, ColumnLinear, RowLinear)):
            return layer
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.full_shape
        with torch.device("meta"):
            return ReplicatedLinear(inputs, outputs, bias=layer.bias is not None)
