"""The trial that lets a form of call be divided by tokens.

A stand-in tower runs whole. At each block, three ranks are played on the same input, and have to give the same output.
Meanwhile every torch function is watched, to see what else reads a block's results.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ....distributed import scheduled
from ....distributed.graph_break import on_graph_break
from ....distributed.sync import Unsupported
from ... import attend, pytree
from ...call import Call
from ...cost_model import TowerProfile, sizes_of
from ...inspect.items import Items
from ...inspect.plans import plan_for
from ...validate import tolerances
from ...validate.batch_invariance import on_stand_in
from ...validate.layer_check import is_library_code
from .block import BOUNDS, Options, SequenceParallelBlock, Share, blocks_run_by, prefix_of, signature, tokens_in
from .forward import Recipe, Stage
from .partition import Partition

ITEMS, RANKS = 2, 3  # one item would hide which axis holds the tokens
SAME_ON_A_PART = (Tensor.dim, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]
OURS = __name__.partition(".")[0]
ESCAPES = "it uses something from inside a block"


class Proof(NamedTuple):
    recipe: Recipe
    workload: TowerProfile


def try_dividing(model: nn.Module, shared: Any, call: Call, items: Items) -> Proof:
    """Raises Unsupported. It relies on the trial of items for random numbers, branches and changes in place."""

    def trial(_: nn.Module, call: Call, items: Items) -> Proof:
        watcher = _Watcher()
        with watcher, blocks_run_by(watcher.run_block), attend.one_call(None):
            output = call.run()
        recipe = watcher.recipe(output)
        return Proof(recipe, _workload(watcher.seen, recipe, call, items))

    return on_stand_in(model, shared, call, items, ITEMS, trial)


class _Seen(NamedTuple):
    """One call of a block."""

    block: SequenceParallelBlock
    shape: torch.Size
    options: Options
    key_width: int


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Seen] = []
        self.read: set[int] = set()  # the stages whose outputs are
        self.outputs, self.inside = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # tensor -> the stage that made it
        self.input: Tensor | None = None  # of the block that is running

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [] if func in SAME_ON_A_PART else pytree.tensors((args, kwargs))
        self._note_reads([x for x in given if x is not self.input])
        result = func(*args, **(kwargs or {}))
        for x in pytree.tensors(result) if self.input is not None else ():
            if not any(x is old for old in given):
                self.inside[x] = len(self.seen)
        return result

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            if x in self.outputs:
                self.read.add(self.outputs[x])
            elif x in self.inside and (self.input is None or self.inside[x] != len(self.seen)):
                raise Unsupported(ESCAPES)

    def run_block(self, block: SequenceParallelBlock, x: Tensor, options: Options) -> Any:
        stage = len(self.seen)
        is_handed_on = x in self.outputs and self.outputs[x] == stage - 1
        self._note_reads(pytree.tensors(options) + ([] if is_handed_on else [x]))
        if stage and not is_handed_on:
            self.read.add(stage - 1)
        self.input = x
        before = x.clone()
        output = block.run(x, **options)
        tokens = tokens_in(output)
        if tokens is x or not torch.equal(x, before):
            raise Unsupported("a block changes its input in place")
        first = self.seen[0] if self.seen else _Seen(block, x.shape, options, 0)
        if x.shape != first.shape:
            raise Unsupported("the shape of its tokens changes from block to block")
        key_width = _play_ranks(block, x, options, prefix_of(first.options, x.shape[-2]), tokens)
        self.seen.append(_Seen(block, x.shape, options, key_width))
        self.input, self.outputs[tokens] = None, stage
        return output

    def recipe(self, output: Any) -> Recipe:
        """While `output` is alive, so are the blocks' results that it holds."""
        if not self.seen:
            raise Unsupported("it runs no stack of transformer blocks")
        if any(x in self.inside and x not in self.outputs for x in pytree.flatten(output).tensors):
            raise Unsupported(ESCAPES)
        _check_known({module for own in self.seen for module in own.block.block.modules()})
        read = {*self.read, *self.outputs.values(), len(self.seen) - 1}
        first, total = self.seen[0].options, self.seen[0].shape[-2]
        bounds = first.get(BOUNDS)
        stages = [
            Stage(own.block.number, own.key_width, n in read, bounds is not None and own.options.get(BOUNDS) is bounds)
            for n, own in enumerate(self.seen)
        ]
        signatures = frozenset((n, signature(own.options, total)) for n, own in enumerate(self.seen))
        return Recipe(tuple(stages), prefix_of(first, total), signatures)


def _check_known(modules: set[nn.Module]) -> None:
    """One trial serves all sizes, and other code may go by its number of tokens, which is now a rank's."""
    for module in sorted(modules, key=lambda module: type(module).__name__):
        is_known = is_library_code(type(module).forward) or plan_for(module)
        replacement = vars(module).get("forward")
        if not is_known or (replacement and not type(replacement).__module__.startswith(OURS)):
            raise Unsupported(f"{type(module).__name__} has a forward of its own; see register_plan()")


class _Sent(Exception):
    """Ends a played rank's first run, once its keys and values are known."""


def _play_ranks(block: SequenceParallelBlock, x: Tensor, options: Options, prefix: int, want: Tensor) -> int:
    """Raises Unsupported unless each rank's part is right. Returns the width of a token's keys and values."""
    partition = Partition.of(x.shape[-2], prefix, RANKS)
    sent: list[Tensor] = []

    def run(rank: int) -> Tensor:
        own = partition.cut(x, -2, rank).contiguous()
        return tokens_in(Share(partition, rank, options, scheduled.gather).run(block, own))

    def send(_: Any, rows: Tensor, own: Tensor) -> None:
        sent.append(own)
        raise _Sent

    def receive(_: Any, rows: Tensor, own: Tensor) -> None:
        torch.cat(sent, out=rows)

    for rank in range(RANKS):
        with on_graph_break(send), suppress(_Sent):
            run(rank)
    with on_graph_break(receive):
        if not all(
            tolerances.is_close(run(rank), partition.cut(want, -2, rank), tolerances.TOWER) for rank in range(RANKS)
        ):
            raise Unsupported("a block mixes its tokens outside attention, or depends on their places")
    return sent[0].shape[2:].numel()


def _workload(seen: list[_Seen], recipe: Recipe, call: Call, items: Items) -> TowerProfile:
    sizes, shape = sizes_of(call, items), seen[0].shape
    frames = sum(size.frames for size in sizes)
    bounds = [own.options.get(BOUNDS) for own in seen]
    counts = [len(sizes) if own is None else len(own) - 1 for own in bounds]  # of segments
    wide = [stage for stage, count in zip(recipe.stages, counts) if count <= frames]  # the others have windows
    always = [stage for stage in recipe.stages if not stage.has_first_segments]
    sometimes = [stage for stage in wide if stage.has_first_segments]
    return TowerProfile(
        tokens_per_unit=shape[:-1].numel() / sum(size.units for size in sizes),
        blocks=len(seen),
        flops_per_token=2 * sum(p.numel() for own in seen for p in own.block.block.parameters()),
        flops_per_pair=2 * sum(stage.key_width for stage in wide),
        by_frame=min(counts) >= frames,
        key_width=max(stage.key_width for stage in recipe.stages),
        exchanges=len(always),
        exchanges_within_frames=len(sometimes),
        width=shape[-1],
        outputs=sum(stage.is_read for stage in recipe.stages),
    )
