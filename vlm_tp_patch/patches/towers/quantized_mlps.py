"""Tells whether a checkpoint stores a timm tower's linear layers quantized, which only stock's layers can load.

The quantization config does not tell: many name every linear layer, yet hold the tower unquantized.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compat.introspection import lookup


def obstacle(config: Any, towers: Mapping[str, nn.Module]) -> str | None:
    if lookup(config, "quant_config") is None:
        return None
    layers = [pair for name, tower in towers.items() for pair in tower.named_modules(prefix=name)]
    linears = {name for name, layer in layers if isinstance(layer, nn.Linear)}
    for stored in sorted(_stored_names(config.model_config)):
        layer, _, tensor = stored.rpartition(".")
        if layer in linears and tensor not in ("weight", "bias"):  # scales, or a packed weight
            return f"{layer} is quantized"
    return None


def _stored_names(model_config: Any) -> list[str]:
    """From the files' headers, here or on the hub. No weights are read."""
    from vllm.transformers_utils import config as files

    folder = Path(model_config.model)
    read_headers = getattr(files, "get_safetensors_params_metadata", None)
    names = list(read_headers(model_config.model, revision=model_config.revision)) if read_headers else []
    for file in () if names else folder.glob("pytorch_model*.bin"):
        names += torch.load(file, map_location="meta", weights_only=True)
    return names
