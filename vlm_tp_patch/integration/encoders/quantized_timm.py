"""Tells whether a checkpoint stores a timm tower's linear layers quantized, which only stock's layers can load.

The quantization config does not tell: many name every linear layer, yet hold the tower unquantized.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..compat.introspection import lookup
from ..compat.loading import stored_names


def obstacle(config: Any, towers: Mapping[str, nn.Module]) -> str | None:
    if lookup(config, "quant_config") is None:
        return None
    layers = [pair for name, tower in towers.items() for pair in tower.named_modules(prefix=name)]
    linears = {name for name, layer in layers if isinstance(layer, nn.Linear)}
    for stored in sorted(stored_names(config.model_config)):
        layer, _, tensor = stored.rpartition(".")
        if layer in linears and tensor not in ("weight", "bias"):  # scales, or a packed weight
            return f"{layer} is quantized"
    return None
