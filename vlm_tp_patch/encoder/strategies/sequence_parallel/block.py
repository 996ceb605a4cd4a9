"""One block, run on one rank's tokens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ....distributed.graph_break import Step
from ....distributed.sync import Unsupported
from ... import attend, pytree
from ...inspect import layers
from .partition import Partition

Options = dict[str, Any]  # a block's arguments, but for its tokens
Handler = Callable[["SequenceParallelBlock", Tensor, Options], Any]
BOUNDS = "cu_seqlens"  # the option that says where segments of packed tokens end
MOST_PREFIX = 16
_handler: ContextVar[Handler | None] = ContextVar("what runs the blocks", default=None)


@contextmanager
def blocks_run_by(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class SequenceParallelBlock:
    """Stands in for `block.forward`. Outside `blocks_run_by` it only passes the call on.

    `fused` is a forward that was planned for the block. `calls_attend`: its attention goes to `attend.current()`.
    """

    def __init__(self, block: nn.Module, number: int, fused: Callable[..., Any] | None, calls_attend: bool) -> None:
        self.block, self.number, self.fused, self.calls_attend = block, number, fused, calls_attend
        self.names = list(layers.parameters_of(block))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = _handler.get()
        if handler is None:
            return self.run(*args, **kwargs)
        options = {**dict(zip(self.names, args)), **kwargs}
        x = options.pop(self.names[0], None)
        if len(options) + 1 != len(args) + len(kwargs) or type(x) is not Tensor or x.dim() not in (2, 3):
            raise Unsupported("its blocks do not take a sequence of tokens")
        return handler(self, x, options)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fused(*args, **kwargs) if self.fused else type(self.block).forward(self.block, *args, **kwargs)


def token_axis(value: Tensor, total: int) -> int | None:
    """A guess at the axis along which an option, such as a mask or rotary positions, has a row for each token."""
    fewest = total - min(MOST_PREFIX, (total - 1) // 2)
    return next((axis for axis in range(-2, -value.dim() - 1, -1) if fewest <= value.shape[axis] <= total), None)


def prefix_of(options: Options, total: int) -> int:
    """How many tokens some option leaves out."""
    lengths = [x.shape[axis] for x in pytree.tensors(options) if (axis := token_axis(x, total)) is not None]
    return total - min(lengths, default=total)


def signature(options: Options, total: int) -> Hashable:
    """Equal for options that are cut alike, and differ only in their tensors' sizes and values."""

    def kind(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            axis = token_axis(leaf, total)
            return leaf.dim(), axis, axis and total - leaf.shape[axis]
        return leaf if leaf is None or isinstance(leaf, (bool, str)) else type(leaf).__name__

    return tuple((name, *map(kind, pytree.leaves(value))) for name, value in options.items())


class Share:
    """One rank's view of a call of a block with these `options`. It serves every block that gets the same ones."""

    def __init__(self, partition: Partition, rank: int, options: Options, all_gather: Step) -> None:
        self.partition, self.rank, self.all_gather = partition, rank, all_gather
        self.count = partition.lengths[rank]
        self.options = {name: self._cut(value) for name, value in options.items()}
        self.segments: attend.Segments | None = None
        self.seen = slice(None)  # the keys that this rank's queries see
        if options.get(BOUNDS) is not None:
            lengths = attend.segments_of(options[BOUNDS]).keys
            if partition.prefix or sum(lengths) != partition.total:
                raise Unsupported(f"{BOUNDS} does not account for its tokens")
            self.segments, self.seen = partition.seen_from(rank, lengths)
            # The block sees one segment, and its attention ours. On the CPU, reading it does not wait for the GPU.
            self.options[BOUNDS] = torch.tensor([0, self.count], dtype=torch.int32, device="cpu")

    def run(self, block: SequenceParallelBlock, own: Tensor, exchanges: bool = True) -> Any:
        """`exchanges` may be false if all the keys that this rank's queries see are its own."""
        calls = 0

        def attention(q: Tensor, k: Tensor, v: Tensor, _: Any = None, **options: Any) -> Tensor:
            nonlocal calls
            calls += 1
            items = len(own) if own.dim() == 3 else 1
            if calls > 1 or q.dim() != 4 or k.shape != v.shape or not q.shape[:2] == k.shape[:2] == (items, self.count):
                raise Unsupported("a block's attention is not one call, with a query and a key for each token")
            return self._attend(q, k, v, options, exchanges)

        with attend.replaced_by(attention), nullcontext() if block.calls_attend else attend.intercepting_sdpa():
            output = block.run(own, **self.options)
        if not calls:
            raise Unsupported("its blocks do not use torch's scaled_dot_product_attention")
        if tokens_in(output).shape != own.shape:
            raise Unsupported("a block changes the shape of its tokens")
        return output

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, exchanges: bool) -> Tensor:
        mask, total = options.get("attn_mask"), self.partition.total
        if options.get("is_causal") or options.get("dropout_p") or k.dtype != v.dtype:
            raise Unsupported("its attention is causal, drops out or mixes types")
        if mask is not None:
            if self.segments or mask.dim() < 2 or mask.shape[-1] != total:
                raise Unsupported("its attention has a mask that does not cover all tokens")
            if mask.shape[-2] == total:  # a position bias that the block holds itself
                options["attn_mask"] = self.partition.cut(mask, -2, self.rank)
        if exchanges:
            k, v = (x[:, self.seen] for x in self.partition.gather(self.all_gather, k, v))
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
    """A block returns its tokens, alone or first in a tuple."""
    tokens, *rest = output if type(output) is tuple and output else (output,)
    if type(tokens) is not Tensor or any(other is not None for other in rest):
        raise Unsupported("a block returns more than its tokens")
    return tokens


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """A guess: the largest list of modules of one class that each have the linear layers of a transformer block."""

    def is_stack(module: nn.Module) -> bool:
        blocks = list(module.children()) if isinstance(module, (nn.ModuleList, nn.Sequential)) else []
        return len(set(map(type, blocks))) == 1 and all(map(may_be_block, blocks))

    def may_be_block(block: nn.Module) -> bool:
        has_layers = sum(isinstance(inner, nn.Linear) for inner in block.modules()) >= 3
        return has_layers and "forward" not in vars(block) and bool(layers.parameters_of(block))

    stacks = sorted(filter(is_stack, model.modules()), key=lambda stack: sum(p.numel() for p in stack.parameters()))
    return list(stacks[-1].children()) if stacks else []
