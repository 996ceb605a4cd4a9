"""A plain PyTorch version of the gated delta net kernel, for Qwen3.5 and Qwen3-Next. It computes in float32."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def _advance(layer: Any, qkv: Any, b: Any, a: Any, window: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """Run one sequence's next tokens, update its two states in place, and return [tokens, value heads, value size].

    `qkv` is [tokens, channels], and `b` and `a` are [tokens, value heads]. `window` is the convolution's last inputs,
    [channels, kernel size - 1], and `state` is [value heads, value size, key size].
    """
    inputs, conv = torch.cat([window.float(), qkv.T.float()], 1), layer.conv1d
    window.copy_(inputs[:, len(qkv) :])
    mixed = (inputs.unfold(1, window.shape[1] + 1, 1) * conv.weight.float()).sum(-1).T
    mixed = mixed if conv.bias is None else mixed + conv.bias
    mixed = F.silu(mixed) if layer.activation in ("silu", "swish") else mixed
    heads, value_size, key_size = state.shape
    keys_and_queries, v = mixed[:, : -heads * value_size], mixed[:, -heads * value_size :].unflatten(1, (heads, -1))
    qk = keys_and_queries.unflatten(1, (2, -1, key_size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], 2).unbind(1)
    decay = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias.float())).exp()
    rate, memory, outputs = b.float().sigmoid(), state.float(), []
    for t in range(len(qkv)):
        memory = memory * decay[t, :, None, None]
        error = v[t, :, :, None] - memory @ k[t, :, :, None]
        memory = memory + rate[t, :, None, None] * error * k[t, :, None]
        outputs.append(memory @ q[t, :, :, None])
    state.copy_(memory)
    return torch.stack(outputs)[..., 0] * key_size**-0.5


def gated_delta_net(qkv: Any, b: Any, a: Any, out: Any, name: Any) -> None:
    """Fill `out` for a batch of decodes and prefills, from and into the state caches of the layer called `name`."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    context = get_forward_context()
    if context.attn_metadata is None:  # a profiling run
        return
    layer = context.no_compile_layers[getattr(name, "value", name)]
    batch = context.attn_metadata[layer.prefix]
    windows, states = layer.kv_cache[:2]
    windows = windows if is_conv_state_dim_first() else windows.transpose(1, 2)
    if windows.shape[2] >= layer.conv_kernel_size:
        raise NotImplementedError("the CPU stand-in has no speculative decoding with linear attention")
    starts, checkpoint = batch.non_spec_query_start_loc.tolist(), getattr(batch, "checkpoint", None)

    def run(slot: int, start: int, end: int) -> None:
        if start < end:
            out[start:end] = _advance(layer, qkv[start:end], b[start:end], a[start:end], windows[slot], states[slot])

    for row in range(batch.num_decodes + batch.num_prefills):
        slot, start = int(batch.non_spec_state_indices_tensor[row]), starts[row]
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            windows[slot], states[slot] = 0, 0
        if checkpoint and checkpoint.offsets[row] and (saved := int(checkpoint.state_indices[row])) > 0:
            run(slot, start, start := start + checkpoint.offsets[row])  # the prefix cache wants the states there
            windows[saved], states[saved] = windows[slot], states[slot]
        run(slot, start, starts[row + 1])
