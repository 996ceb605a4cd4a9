"""Attention over one rank's heads, for layers whose stock forward assumes that they have all of them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...inspect.layers import MASKS


class LocalAttention:
    """A replacement for the layer's forward. `columns` names the fused projection, or those of q, k and v."""

    def __init__(self, columns: tuple[str, ...], row: str, head_dim: int, returns_tuple: bool) -> None:
        self.columns, self.row, self.head_dim, self.returns_tuple = columns, row, head_dim, returns_tuple

    def __call__(self, layer: nn.Module, x: torch.Tensor, **given: Any) -> Any:
        """Attend on `x`: (items, tokens, width). Call it inside `local_columns()`."""
        heads = [layer.get_submodule(name)(x).unflatten(-1, (-1, self.head_dim)) for name in self.columns]
        if len(heads) == 1:
            heads = list(heads[0].chunk(3, -2))
        elif self.columns[0].startswith("k"):  # CLIP's and SigLIP's order
            heads = [heads[2], heads[0], heads[1]]
        q, k, v = (t.transpose(1, 2) for t in heads)
        if hasattr(layer, "q_norm"):
            q, k = layer.get_submodule("q_norm")(q), layer.get_submodule("k_norm")(k)
        masks: list[torch.Tensor] = [given[name] for name in MASKS if given.get(name) is not None]
        mask = sum(masks[1:], masks[0]) if masks else None
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(given.get("is_causal")))
        out = layer.get_submodule(self.row)(out.transpose(1, 2).flatten(2))
        return (out, None) if self.returns_tuple else out
