"""One call of a tower, with its blocks run on this rank's tokens. The tower's own code passes them along."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ....distributed import scheduled
from ....distributed.sync import Retry, Unsupported
from ... import attend
from ...call import Call
from .block import BOUNDS, Options, SequenceParallelBlock, Share, blocks_run_by, signature, tokens_in
from .partition import Partition


class Stage(NamedTuple):
    """What a trial saw of one call of a block."""

    block: int
    key_width: int  # a token's keys and values, in elements
    is_read: bool  # by more than the next block, so that the ranks have to gather its output
    has_first_segments: bool  # its bounds are those of the first stage


class Recipe(NamedTuple):
    stages: tuple[Stage, ...]
    prefix: int
    signatures: frozenset[tuple[int, Hashable]]  # a stage's number, and options that it was tried with


def divided(call: Call, recipe: Recipe, rank: int, size: int) -> Call:
    """A call that gives the same output, if all ranks run it inside `relay.relayed`."""
    return call._replace(function=partial(_run, call.function, recipe, rank, size))


def _run(function: Callable[..., Any], recipe: Recipe, rank: int, size: int, /, *args: Any, **kwargs: Any) -> Any:
    division = _Division(recipe, rank, size)
    with blocks_run_by(division.run_block):
        output = function(*args, **kwargs)
    if division.done < len(recipe.stages):
        raise Unsupported("it runs other blocks than its trial did")
    return output


class _Division:
    def __init__(self, recipe: Recipe, rank: int, size: int) -> None:
        self.recipe, self.rank, self.size = recipe, rank, size
        self.done = 0
        self.handed_on: Tensor | None = None  # the last block's output, if that is this rank's part alone
        self.shares: dict[Hashable, tuple[Options, Hashable, Share]] = {}  # by the ids of the options, kept alive here

    def run_block(self, block: SequenceParallelBlock, x: Tensor, options: Options) -> Any:
        stages = self.recipe.stages
        if self.done == len(stages) or stages[self.done].block != block.number:
            raise Unsupported("it runs other blocks than its trial did")
        stage = stages[self.done]
        if self.done == 0:
            self._begin(x, options)
        if self.handed_on is None and x.shape == self.shape:
            x = self.partition.cut(x, -2, self.rank).contiguous()
        elif x is not self.handed_on:
            raise Unsupported("a block does not get the tokens that the one before it returned")
        if stage.has_first_segments and options.get(BOUNDS) is not self.first_bounds:
            raise Unsupported("a block has other segments than in its trial")

        output = self._share_for(options).run(block, x, self._exchanges(stage))
        self.done += 1
        self.handed_on = None if stage.is_read else tokens_in(output)
        return self._gathered(output) if stage.is_read else output

    def _begin(self, x: Tensor, options: Options) -> None:
        """The first block's input shows all that the ranks will send."""
        self.shape, self.first_bounds = x.shape, options.get(BOUNDS)
        segments = () if self.first_bounds is None else attend.segments_of(self.first_bounds).keys
        self.partition = Partition.of(x.shape[-2], self.recipe.prefix, self.size, segments)
        widths = []
        for stage in self.recipe.stages:
            widths += [stage.key_width] * self._exchanges(stage) + [x.shape[-1]] * stage.is_read
        row_bytes = max(self.partition.lengths) * x.shape[:-2].numel() * x.element_size()
        self.all_gather = partial(scheduled.gather, tuple(width * row_bytes for width in widths))

    def _exchanges(self, stage: Stage) -> bool:
        return not (stage.has_first_segments and self.partition.cuts_no_segment)

    def _share_for(self, options: Options) -> Share:
        key = (*options, *map(id, options.values()))
        if key not in self.shares:
            share = Share(self.partition, self.rank, options, self.all_gather)
            self.shares[key] = options, signature(options, self.partition.total), share
        _, kind, share = self.shares[key]
        if (self.done, kind) not in self.recipe.signatures:
            raise Unsupported("its blocks get other arguments than in its trial", Retry.NOW)
        return share

    def _gathered(self, output: Any) -> Any:
        own = tokens_in(output)
        (tokens,) = self.partition.gather(self.all_gather, own if own.dim() == 3 else own[None])
        tokens = tokens.contiguous().view(self.shape)
        return (tokens, *output[1:]) if isinstance(output, tuple) else tokens
