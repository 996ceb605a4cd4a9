"""The attention kernel that vLLM ships for packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

FLASH_ATTENTION = 3  # a third faster than torch's on Hopper; elsewhere it fails validation, and torch's is used


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, scale: float | None
) -> Tensor:
    """Attend within each sequence. `q`, `k`, `v`: [tokens, heads, head_dim]; `cu_q`, `cu_k`: their cu_seqlens."""
    lengths = {"max_seqlen_q": max_q, "cu_seqlens_q": cu_q, "max_seqlen_k": max_k, "cu_seqlens_k": cu_k}
    return _flash_attention()(q, k, v, **lengths, softmax_scale=scale, fa_version=FLASH_ATTENTION)


@functools.cache
def _flash_attention() -> Callable[..., Tensor]:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, is_fa_version_supported

    if not is_fa_version_supported(FLASH_ATTENTION):  # on another GPU, the kernel would end the process
        raise NotImplementedError(f"vLLM has no FlashAttention {FLASH_ATTENTION} for this GPU")
    return flash_attn_varlen_func
