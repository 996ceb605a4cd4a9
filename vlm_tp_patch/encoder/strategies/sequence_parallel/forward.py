"""Runs a tower's call with its blocks on this rank's tokens. The tower's code passes the shard between the blocks."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ....distributed import scheduled
from ....distributed.sync import Retry, Unsupported
from ... import attend
from ...call import Call
from .block import CU_SEQLENS, BlockKwargs, SequenceParallelBlock, SequenceShard, blocks_run_by, signature, tokens_in
from .partition import Partition

OTHER_BLOCKS = "it runs other blocks than in validation"


class Stage(NamedTuple):
    """One call of a block, as validation saw it."""

    block: int
    key_width: int  # a token's keys and values, in elements
    gathers_output: bool  # since more than the next block reads it
    has_first_segments: bool  # it gets the first stage's cu_seqlens


class BlockTrace(NamedTuple):
    """How a tower called its blocks in validation. Every real call is checked against it."""

    stages: tuple[Stage, ...]
    prefix: int  # the leading tokens that every rank has; see Partition
    signatures: frozenset[tuple[int, Hashable]]  # a stage's index, and a signature that it was validated with


def sequence_parallel_call(call: Call, trace: BlockTrace, rank: int, world_size: int) -> Call:
    """Return a call that gives the same output as `call`, if all ranks run it inside `run_scheduled`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        forward = _ShardedForward(trace, rank, world_size)
        with blocks_run_by(forward.run_block):
            output = call.function(*args, **kwargs)
        if forward.stage_index < len(trace.stages):
            raise Unsupported(OTHER_BLOCKS)
        return output

    return call._replace(function=run)


class _ShardedForward:
    """The state of one call of the tower, as it goes from block to block."""

    def __init__(self, trace: BlockTrace, rank: int, world_size: int) -> None:
        self.trace, self.rank, self.world_size = trace, rank, world_size
        self.stage_index = 0
        self.local_output: Tensor | None = None  # of the previous block, unless it was gathered
        self.shards: dict[Hashable, tuple[BlockKwargs, Hashable, SequenceShard]] = {}  # by ids, so it keeps the kwargs

    def run_block(self, block: SequenceParallelBlock, x: Tensor, kwargs: BlockKwargs) -> Any:
        stages = self.trace.stages
        if self.stage_index == len(stages) or stages[self.stage_index].block != block.number:
            raise Unsupported(OTHER_BLOCKS)
        stage = stages[self.stage_index]
        if self.stage_index == 0:
            self._plan_gathers(x, kwargs)
        if self.local_output is None and x.shape == self.shape:
            x = self.partition.cut(x, -2, self.rank).contiguous()
        elif x is not self.local_output:
            raise Unsupported("a block does not get the tokens that the one before it returned")
        if stage.has_first_segments and kwargs.get(CU_SEQLENS) is not self.first_cu_seqlens:
            raise Unsupported("a block has other segments than in validation")

        output = self._shard_for(kwargs).run(block, x, self._gathers_kv(stage))
        self.stage_index += 1
        self.local_output = None if stage.gathers_output else tokens_in(output)
        return self._gather_output(output) if stage.gathers_output else output

    def _plan_gathers(self, x: Tensor, kwargs: BlockKwargs) -> None:
        """Partition the first block's input, ([items,] tokens, width), and derive the size of every all-gather."""
        self.shape, self.first_cu_seqlens = x.shape, kwargs.get(CU_SEQLENS)
        segments = () if self.first_cu_seqlens is None else attend.segments_of(self.first_cu_seqlens).keys
        self.partition = Partition.of(x.shape[-2], self.trace.prefix, self.world_size, segments)
        widths = []
        for stage in self.trace.stages:
            widths += [stage.key_width] * self._gathers_kv(stage) + [x.shape[-1]] * stage.gathers_output
        column_bytes = max(self.partition.lengths) * x.shape[:-2].numel() * x.element_size()
        self.all_gather = partial(scheduled.gather, tuple(width * column_bytes for width in widths))

    def _gathers_kv(self, stage: Stage) -> bool:
        return not (stage.has_first_segments and self.partition.cuts_no_segment)

    def _shard_for(self, kwargs: BlockKwargs) -> SequenceShard:
        key = (*kwargs, *map(id, kwargs.values()))
        if key not in self.shards:
            shard = SequenceShard(self.partition, self.rank, kwargs, self.all_gather)
            self.shards[key] = kwargs, signature(kwargs, self.partition.total), shard
        _, kwargs_signature, shard = self.shards[key]
        if (self.stage_index, kwargs_signature) not in self.trace.signatures:
            raise Unsupported("its blocks get other arguments than in validation", Retry.NOW)
        return shard

    def _gather_output(self, output: Any) -> Any:
        local = tokens_in(output)
        (tokens,) = self.partition.gather(self.all_gather, local if local.dim() == 3 else local[None])
        tokens = tokens.contiguous().view(self.shape)
        return (tokens, *output[1:]) if isinstance(output, tuple) else tokens
