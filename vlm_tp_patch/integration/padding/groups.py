"""How a quantized checkpoint groups a layer's features, and along which axes its tensors follow them.

A padded feature has a scale of zero, so it adds nothing, whatever a kernel makes of its weight and zero point.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

OUTPUTS, INPUTS = 0, 1  # the axes of an unquantized weight
TILE = 128  # Marlin needs a rank's inputs to be a multiple of it: with activation order, and in older releases always
QUANTIZED_TENSORS = ("qweight", "weight_scale_inv")


class FeatureAxis(NamedTuple):
    """The dimension of a stored tensor along which features lie, and how many of them each entry covers."""

    dim: int
    features: int = 1


class Groups(NamedTuple):
    """A layer's quantization groups. The defaults describe an unquantized layer."""

    method: str = ""
    inputs: int = 1  # with one scale
    outputs: int = 1
    packed: int = 1  # values in an int32
    is_reordered: bool = False  # GPTQ's activation order: `g_idx` gives each input's group
    step: int = 1  # stock needs a rank's inputs to be a multiple of it

    @classmethod
    def of(cls, stored: Mapping[str, Any], loader: str) -> Groups | None:
        """Parse a checkpoint's `quantization_config`, given vLLM's name for its method. None for other formats."""
        method, block = str(stored.get("quant_method")).lower(), stored.get("weight_block_size")
        if method == "fp8" and block:
            return cls(method, block[1], block[0], step=block[1])
        bits, group = stored.get("bits") or stored.get("w_bit"), stored.get("group_size") or stored.get("q_group_size")
        packing = str(stored.get("checkpoint_format") or stored.get("version") or "gemm").lower()
        if method not in ("awq", "gptq") or packing not in ("gemm", "gptq", "gptq_v2") or bits not in (2, 4, 8):
            return None
        if not group or group < 0 or stored.get("is_marlin_format") or any((stored.get("dynamic") or {}).values()):
            return None
        is_reordered = method == "gptq" and bool(stored.get("desc_act"))
        step = math.lcm(group, TILE) if is_reordered and loader.endswith(("marlin", "auto_gptq")) else group
        return cls(method, group, 1, 32 // bits, is_reordered, step)

    @property
    def unit(self) -> int:
        """The fewest features that fill complete groups, as one layer's outputs and as the next one's inputs."""
        return math.lcm(self.inputs, self.outputs, self.packed)

    def feature_axis(self, tensor: str, axis: int) -> FeatureAxis | None:
        """Locate the layer's OUTPUTS or INPUTS in `tensor`. None if it has no such axis; KeyError if it is unknown."""
        dim0, dim1 = FeatureAxis(0), FeatureAxis(1)
        scales = dim1, FeatureAxis(0, self.inputs)
        packed_outputs, packed_inputs = (FeatureAxis(1, self.packed), dim0), (dim1, FeatureAxis(0, self.packed))
        return {
            "weight": (dim0, dim1),
            "bias": (dim0, None),
            "weight_scale_inv": (FeatureAxis(0, self.outputs), FeatureAxis(1, self.inputs)),
            "qweight": packed_outputs if self.method == "awq" else packed_inputs,
            "scales": scales,
            "qzeros": (packed_outputs[OUTPUTS], scales[INPUTS]),
            "g_idx": (None, dim0),
        }[tensor][axis]
