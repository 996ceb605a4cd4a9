"""What a checkpoint's quantization means for padding: whether zeros add nothing in it, and in which steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..compat.introspection import lookup

# In these a padded feature has a weight or a scale of zero, whatever a kernel makes of its zero point.
METHODS = ("awq", "gptq", "fp8", "compressed-tensors")
FORMATS = (
    *("gemm", "gptq", "gptq_v2", "dense", "mixed-precision"),
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
)
# What a rank's padded width is a multiple of: for tensor cores, for 8-bit kernels, and for Marlin and Machete.
PLAIN_STEP, BYTE_STEP, TILE = 8, 32, 128


def group_size(model_config: Any) -> int:
    """Return the fewest features that fill whole groups or blocks in every quantized layer."""
    fields = _fields(_stored(model_config), "group_size", "q_group_size", "weight_block_size", "block_structure")
    sizes = (size for value in fields for size in (value if isinstance(value, list) else [value]))
    return math.lcm(*(size for size in sizes if isinstance(size, int) and size > 0))


def step(model_config: Any) -> int:
    """Return what the width on a rank is padded to a multiple of."""
    if not model_config.quantization:
        return PLAIN_STEP
    stored, group = _stored(model_config), group_size(model_config)
    is_packed = "pack-quantized" in _fields(stored, "format") or any(_fields(stored, "bits", "w_bit"))
    return math.lcm(group, TILE) if group > 1 or is_packed else BYTE_STEP


def obstacle(model_config: Any) -> str | None:
    """Return why this model's quantization rules out padding, if it does."""
    if not model_config.quantization:
        return None
    stored = _stored(model_config)
    method = str(stored.get("quant_method") or model_config.quantization).lower().replace("_", "-")
    if method not in METHODS:
        return f"it is quantized by {method}, and not by AWQ, GPTQ, FP8 or compressed-tensors"
    layouts = [*_fields(stored, "format", "checkpoint_format"), *[stored.get("version")] * (method == "awq")]
    if unknown := [layout for layout in layouts if layout and str(layout).lower() not in FORMATS]:
        return f"its quantized weights are stored as {unknown[0]}"
    if stored.get("is_marlin_format") or any(bits not in (2, 4, 8) for bits in _fields(stored, "bits", "num_bits")):
        return "its quantized weights are not packed in whole features"
    if stored.get("transform_config"):
        return "its quantization rotates a layer's features"
    if any(order in (True, "group", "dynamic") for order in _fields(stored, "desc_act", "actorder")):
        return "its quantization has activation order (desc_act), which Marlin gets wrong on a shard"
    return None


def _stored(model_config: Any) -> Mapping[str, Any]:
    paths = "hf_config.quantization_config", "hf_text_config.quantization_config", "hf_config.compression_config"
    stored = lookup(model_config, *paths) if model_config.quantization else None
    return stored if isinstance(stored, Mapping) else {}


def _fields(stored: Mapping[str, Any], *names: str) -> Iterator[Any]:
    """Yield the values under these names at any depth, since layers may each have a scheme of their own."""
    for name, value in stored.items():
        if isinstance(value, Mapping):
            yield from _fields(value, *names)
        elif name in names and value is not None:
            yield value
