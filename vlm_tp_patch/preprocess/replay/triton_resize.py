"""One pass of an 8-bit resize as a Triton kernel, imported only on a GPU."""

import torch
import triton
import triton.language as tl

BLOCK = 512


# No argument is specialized, so that the kernel that was compiled at start-up serves every size.
@triton.jit(do_not_specialize=["x", "count", "old", "new", "inner", "taps", "bits"])
def _resize(x, out, table, count, old, new, inner, taps, bits, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    position = at // inner % new
    line = x + at // (inner * new) * old * inner + at % inner
    first = tl.load(table + position, inside, 0)
    total = tl.zeros((BLOCK,), tl.int32) + (1 << (bits - 1))
    for tap in range(taps):
        pixel = tl.load(line + tl.minimum(first + tap, old - 1) * inner, inside, 0)
        total += pixel.to(tl.int32) * tl.load(table + (tap + 1) * new + position, inside, 0)
    tl.store(out + at, tl.minimum(tl.maximum(total >> bits, 0), 255).to(tl.uint8), inside)


def one_pass(x: torch.Tensor, axis: int, table: torch.Tensor, bits: int) -> torch.Tensor:
    """Resize contiguous `x` along `axis`. `table` (1 + taps, new) has each output's first input, and its weights."""
    rows, new = table.shape
    out = x.new_empty((*x.shape[:axis], new, *x.shape[axis + 1 :]))
    grid, inner = (triton.cdiv(out.numel(), BLOCK),), x.shape[axis + 1 :].numel()
    _resize[grid](x, out, table, out.numel(), x.shape[axis], new, inner, rows - 1, bits, BLOCK)
    return out
