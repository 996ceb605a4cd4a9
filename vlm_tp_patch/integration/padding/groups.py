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


class Run(NamedTuple):
    """Where features lie in a stored tensor: `features` of them to each entry along `dim`."""

    dim: int
    features: int = 1


class Groups(NamedTuple):
    """The default is an unquantized layer's."""

    method: str = ""
    inputs: int = 1  # that share a scale
    outputs: int = 1
    packed: int = 1  # values in an int32
    is_reordered: bool = False  # GPTQ's activation order: `g_idx` gives each input's group
    step: int = 1  # stock needs a rank's inputs to be a multiple of it

    @classmethod
    def of(cls, stored: Mapping[str, Any], loader: str) -> Groups | None:
        """From a checkpoint's `quantization_config` and vLLM's name for its method. None for any other format."""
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
        """The fewest features that are whole groups, as one layer's outputs and as the next one's inputs."""
        return math.lcm(self.inputs, self.outputs, self.packed)

    def run(self, tensor: str, axis: int) -> Run | None:
        """For the layer's OUTPUTS or INPUTS. None if the tensor has no such axis, and KeyError if it is unknown."""
        scales = Run(1), Run(0, self.inputs)
        packed_outputs, packed_inputs = (Run(1, self.packed), Run(0)), (Run(1), Run(0, self.packed))
        return {
            "weight": (Run(0), Run(1)),
            "bias": (Run(0), None),
            "weight_scale_inv": (Run(0, self.outputs), Run(1, self.inputs)),
            "qweight": packed_outputs if self.method == "awq" else packed_inputs,
            "scales": scales,
            "qzeros": (packed_outputs[OUTPUTS], scales[INPUTS]),
            "g_idx": (None, Run(0)),
        }[tensor][axis]
