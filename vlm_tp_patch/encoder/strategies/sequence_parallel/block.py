"""Runs one block on one rank's shard of the tokens."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ....context import scoped
from ....distributed.graph_break import Collective
from ....distributed.sync import Unsupported
from ... import attend, pytree
from ...inspect import layers
from .partition import Partition

BlockKwargs = dict[str, Any]  # a block's arguments by name, without its tokens
Handler = Callable[["SequenceParallelBlock", Tensor, BlockKwargs], Any]
CU_SEQLENS = "cu_seqlens"  # the argument that says where segments of packed tokens end
MAX_PREFIX = 16  # class and register tokens
_handler: ContextVar[Handler | None] = ContextVar("what runs the blocks", default=None)


def blocks_run_by(handler: Handler) -> AbstractContextManager[None]:
    return scoped(_handler, handler)


class SequenceParallelBlock:
    """The override of `block.forward`. Outside `blocks_run_by` it only passes the call on.

    `fused` is a forward that was planned for the block. `calls_attend`: its attention goes to `attend.current()`.
    """

    def __init__(self, block: nn.Module, number: int, fused: Callable[..., Any] | None, calls_attend: bool) -> None:
        self.block, self.number, self.fused, self.calls_attend = block, number, fused, calls_attend
        self.names = list(layers.parameters_of(block))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = _handler.get()
        if handler is None:
            return self.run(*args, **kwargs)
        named = {**dict(zip(self.names, args)), **kwargs}
        x = named.pop(self.names[0], None)
        if len(named) + 1 != len(args) + len(kwargs) or type(x) is not Tensor or x.dim() not in (2, 3):
            raise Unsupported("its blocks do not take a sequence of tokens")
        return handler(self, x, named)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fused(*args, **kwargs) if self.fused else type(self.block).forward(self.block, *args, **kwargs)


def token_axis(value: Tensor, total: int) -> int | None:
    """Guess the axis along which an argument, such as a mask or rotary positions, has a row for each token."""
    fewest = total - min(MAX_PREFIX, (total - 1) // 2)
    return next((axis for axis in range(-2, -value.dim() - 1, -1) if fewest <= value.shape[axis] <= total), None)


def prefix_of(kwargs: BlockKwargs, total: int) -> int:
    """Return how many leading tokens some argument has no rows for."""
    lengths = [x.shape[axis] for x in pytree.tensors(kwargs) if (axis := token_axis(x, total)) is not None]
    return total - min(lengths, default=total)


def signature(kwargs: BlockKwargs, total: int) -> Hashable:
    """Return a key that is equal for arguments that are sharded alike, whatever their tensors' sizes and values."""

    def kind(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            axis = token_axis(leaf, total)
            return leaf.dim(), axis, axis and total - leaf.shape[axis]
        return leaf if leaf is None or isinstance(leaf, (bool, str)) else type(leaf).__name__

    return tuple((name, *map(kind, pytree.leaves(value))) for name, value in kwargs.items())


class SequenceShard:
    """One rank's shard of a block's arguments. It runs every block that gets the same `kwargs`."""

    def __init__(self, partition: Partition, rank: int, kwargs: BlockKwargs, all_gather: Collective) -> None:
        self.partition, self.rank, self.all_gather = partition, rank, all_gather
        self.count = partition.lengths[rank]
        self.kwargs = {name: self._cut(value) for name, value in kwargs.items()}
        self.segments: attend.Segments | None = None
        self.visible_keys = slice(None)  # to this rank's queries
        if kwargs.get(CU_SEQLENS) is not None:
            lengths = attend.segments_of(kwargs[CU_SEQLENS]).keys
            if partition.prefix or sum(lengths) != partition.total:
                raise Unsupported(f"{CU_SEQLENS} does not account for its tokens")
            self.segments, self.visible_keys = partition.seen_from(rank, lengths)
            # The block sees one segment, and its attention ours. On the CPU, reading it does not wait for the GPU.
            self.kwargs[CU_SEQLENS] = torch.tensor([0, self.count], dtype=torch.int32, device="cpu")

    def run(self, block: SequenceParallelBlock, local: Tensor, gathers_kv: bool = True) -> Any:
        """Run `block` on `local` ([items,] local tokens, width). Without `gathers_kv`, it sees only local keys."""
        calls = 0

        def attention(q: Tensor, k: Tensor, v: Tensor, _: Any = None, **options: Any) -> Tensor:
            nonlocal calls
            calls += 1
            shape = len(local) if local.dim() == 3 else 1, self.count
            if calls > 1 or q.dim() != 4 or k.shape != v.shape or not q.shape[:2] == k.shape[:2] == shape:
                raise Unsupported("a block's attention is not one call, with a query and a key for each token")
            return self._attend(q, k, v, options, gathers_kv)

        with attend.replaced_by(attention), nullcontext() if block.calls_attend else attend.intercepting_sdpa():
            output = block.run(local, **self.kwargs)
        if not calls:
            raise Unsupported("its blocks do not use torch's scaled_dot_product_attention")
        if tokens_in(output).shape != local.shape:
            raise Unsupported("a block changes the shape of its tokens")
        return output

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], gathers_kv: bool) -> Tensor:
        mask, total = options.get("attn_mask"), self.partition.total
        if options.get("is_causal") or options.get("dropout_p") or k.dtype != v.dtype:
            raise Unsupported("its attention is causal, drops out or mixes types")
        if mask is not None:
            if self.segments or mask.dim() < 2 or mask.shape[-1] != total:
                raise Unsupported("its attention has a mask that does not cover all tokens")
            if mask.shape[-2] == total:  # a position bias that the block holds itself
                options["attn_mask"] = self.partition.cut(mask, -2, self.rank)
        if gathers_kv:
            k, v = (x[:, self.visible_keys] for x in self.partition.gather(self.all_gather, k, v))
        return attend.attend(q, k, v, self.segments, **options)

    def _cut(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._cut, value))
        axis = token_axis(value, self.partition.total) if isinstance(value, Tensor) else None
        if axis is None:
            return value
        if self.partition.total - value.shape[axis] not in (0, self.partition.prefix):
            raise Unsupported("its blocks' arguments leave out different numbers of tokens")
        return self.partition.cut(value, axis, self.rank)


def tokens_in(output: Any) -> Tensor:
    """Return the tokens in a block's output, where they are alone or first in a tuple."""
    tokens, *rest = output if type(output) is tuple and output else (output,)
    if type(tokens) is not Tensor or any(other is not None for other in rest):
        raise Unsupported("a block returns more than its tokens")
    return tokens


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Guess the blocks: the largest list of modules of one class that each have a transformer block's linears."""

    def is_block_list(module: nn.Module) -> bool:
        blocks = list(module.children()) if isinstance(module, (nn.ModuleList, nn.Sequential)) else []
        return len(set(map(type, blocks))) == 1 and all(map(may_be_block, blocks))

    def may_be_block(block: nn.Module) -> bool:
        has_layers = sum(isinstance(inner, nn.Linear) for inner in block.modules()) >= 3
        return has_layers and "forward" not in vars(block) and bool(layers.parameters_of(block))

    lists = sorted(filter(is_block_list, model.modules()), key=lambda found: sum(p.numel() for p in found.parameters()))
    return list(lists[-1].children()) if lists else []
