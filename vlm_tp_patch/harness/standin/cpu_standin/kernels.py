"""Plain PyTorch versions of vLLM's attention kernels."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, window: int | None = None, causal: bool = True
) -> torch.Tensor:
    """Compute the attention of one sequence's last len(q) tokens. All are [tokens, heads, head size]."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    positions = torch.arange(len(k))
    back = positions[len(k) - len(q) :, None] - positions
    visible = (back >= 0) & (back < (window if window and window > 0 else len(k)))
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible if causal else None, scale=scale)[0].transpose(0, 1)


def attend_prompts(q: Any, k: Any, v: Any, lengths: list[int], scale: float, window: int | None = None) -> torch.Tensor:
    prompts = zip(q.split(lengths), k.split(lengths), v.split(lengths))
    return torch.cat([attend(queries, keys, values, scale, window) for queries, keys, values in prompts])


def locate(table: torch.Tensor, length: int, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The block and offset of each of a sequence's tokens."""
    positions = torch.arange(length)
    return table.long()[positions // block_size], positions % block_size


def cpu_attn_reshape_and_cache(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any, *_: Any, **__: Any
) -> None:
    used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[used] // size, :, slots[used] % size] = new[used]


def cpu_attention_with_kv_cache(query: Any, key_cache: Any, value_cache: Any, output: Any, **given: Any) -> None:
    if given["softcap"] or given["alibi_slopes"] is not None or given["s_aux"] is not None:
        raise NotImplementedError("the CPU stand-in has plain attention only")
    window, starts = given["sliding_window"], given["query_start_loc"].tolist()
    window = window[0] + 1 if isinstance(window, tuple) else window
    if not given["causal"] and window and window > 0:
        raise NotImplementedError("the CPU stand-in has sliding windows in causal attention only")
    for table, length, a, b in zip(given["block_table"], given["seq_lens"].tolist(), starts, starts[1:]):
        block, offset = locate(table, length, key_cache.shape[2])
        output[a:b] = attend(
            query[a:b],
            key_cache[block, :, offset],
            value_cache[block, :, offset],
            given["scale"],
            window,
            given["causal"],
        )


def sdpa_backend_forward(
    impl: Any, layer: Any, q: Any, k: Any, v: Any, kv_cache: Any, batch: Any, *_: Any, **__: Any
) -> Any:
    """For the releases whose CPU backend is TorchSDPA, in the V0 and V1 engines."""
    if batch is None:
        return q
    q, k, v = (t.reshape(len(t), -1, impl.head_size) for t in (q, k, v))
    cache = kv_cache.view(2, kv_cache.shape[1], -1, impl.num_kv_heads, impl.head_size)
    cache.flatten(1, 2)[:, batch.slot_mapping] = torch.stack([k, v])
    sequences: list[tuple[int, int, Any]] = []  # new tokens, all tokens, block table
    if batch.num_prefills and batch.prefill_block_tables is None:  # whole prompts, not yet in the cache
        lengths = batch.seq_lens[: batch.num_prefills]
        return attend_prompts(q, k, v, lengths, impl.scale, impl.sliding_window).flatten(1)
    if batch.num_prefills:
        starts = getattr(batch, "prefill_query_start_loc", None)
        new = (batch.query_start_loc if starts is None else starts).diff().tolist()
        sequences += zip(new, batch.kv_start_loc.diff().tolist(), batch.prefill_block_tables)
    if batch.num_decode_tokens:
        count = len(batch.block_tables)
        with_drafts = count < batch.num_decode_tokens
        new = batch.query_start_loc.diff()[-count:].tolist() if with_drafts else [1] * count
        sequences += zip(new, batch.seq_lens_tensor[-count:].tolist(), batch.block_tables)
    outputs = []
    for queries, (_new, length, table) in zip(q.split([s[0] for s in sequences]), sequences):
        block, offset = locate(table, length, cache.shape[2])
        keys, values = cache[:, block, offset]
        outputs.append(attend(queries, keys, values, impl.scale, impl.sliding_window))
    return torch.cat(outputs).flatten(1)
