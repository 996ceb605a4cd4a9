"""A plain PyTorch version of the fused mixture-of-experts kernel. It computes in float32."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def run_experts(
    x: torch.Tensor,
    w13: Any,
    w2: Any,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: str,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the weighted sum of this rank's experts for each token of `x`, [tokens, hidden].

    For each local expert, `w13` has the gate and up projections, [2 * width, hidden], and `w2` has [hidden, width].
    `expert_map` gives each expert's local index, or -1 if another rank has it.
    """
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"the CPU stand-in has no experts with the activation {activation}")
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros(x.shape)
    for expert, (first, second) in enumerate(zip(w13, w2)):
        tokens, choices = (local_ids == expert).nonzero().unbind(1)
        gate, up = F.linear(x[tokens].float(), first.float()).chunk(2, 1)
        outputs = F.linear(ACTIVATIONS[activation](gate) * up, second.float())
        total.index_add_(0, tokens, outputs * topk_weights[tokens, choices, None])
    return total.to(x.dtype)


def apply(kernel: Any, output: Any, hidden_states: Any, w1: Any, w2: Any, **given: Any) -> None:
    """Take the place of `CPUUnquantizedExperts.apply`, whose compiled kernel knows no expert map."""
    extras = kernel.w1_bias, kernel.w2_bias, kernel.quant_config.gemm1_clamp_limit
    if given["apply_router_weight_on_input"] or any(extra is not None for extra in extras):
        raise NotImplementedError("the CPU stand-in has no experts with biases, clamping or weighted inputs")
    routing = given["topk_weights"], given["topk_ids"]
    output.copy_(run_experts(hidden_states, w1, w2, *routing, given["activation"].value, given["expert_map"]))
