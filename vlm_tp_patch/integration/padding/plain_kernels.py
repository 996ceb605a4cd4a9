"""Stands in for attention's kernels during validation. They mix a head's tensors as the real ones do."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ...encoder.validate.randomness import noise
from .heads import Heads, Sources


class PlainAttention:
    """In place of vLLM's `Attention`. Inputs and output are [tokens, heads * head width]."""

    def __init__(self, heads: Heads, kv_sources: Sources) -> None:
        self.heads, self.kv_sources = heads, kv_sources
        self.impl = SimpleNamespace()  # the Transformers backend of old releases sets its scale

    def forward(self, query: torch.Tensor, key: Any, value: Any, *_: Any, **__: Any) -> torch.Tensor:
        tokens, dtype = len(query), query.dtype
        if key is None:  # it reads another layer's cache
            cached = noise([tokens, self.heads.width], device=query.device)
            shown = [cached * 0 if at is None else cached.roll(at, -1) for at in self.kv_sources]
            key = value = torch.stack(shown, 1)
        query = query.float().reshape(tokens, self.heads.queries, -1)
        key, value = (
            x.float().reshape(tokens, self.heads.kv, -1).repeat_interleave(self.heads.queries // self.heads.kv, 1)
            for x in (key, value)
        )
        weights = torch.einsum("thd,shd->hts", query, key).mul(query.shape[-1] ** -0.5).softmax(-1)
        return torch.einsum("hts,shd->thd", weights, value).flatten(1).to(dtype)


class PlainDeltaRule(TorchFunctionMode):
    """In place of the custom op at the core of a gated delta net. Each token sees only itself."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(function, "__name__", "").endswith("gdn_attention_core"):
            return function(*args, **kwargs or {})
        layer, (qkv, b, a, output) = self.layer, args[:4]
        qkv = F.silu(qkv.float() * layer.conv1d.weight.flatten(1).sum(1))
        query, key, value = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        match = (query * key).unflatten(1, (layer.num_k_heads, -1)).mean(-1)
        decay = torch.exp(-layer.A_log.exp() * F.softplus(a + layer.dt_bias))
        gain = match.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1) * b.sigmoid() * decay
        output.copy_(gain[..., None] * value.view_as(output))
        return None
