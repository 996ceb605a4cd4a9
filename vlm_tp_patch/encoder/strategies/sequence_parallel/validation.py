"""Validates that a tower's call can run sequence-parallel, by running a clone of the tower unsharded.

Each block must give the same output on simulated ranks (`_simulate_ranks`). And since a rank will have only its shard
of whatever a block computes, every other reader of that must be known (`_Tracer`).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ....distributed.sync import Unsupported
from ... import attend, pytree
from ...batch import sizes_of
from ...call import Call
from ...cost_model import TowerProfile
from ...inspect.items import Items
from ...inspect.plans import plan_for
from ...overrides import is_our_override
from ...validate import tolerances
from ...validate.batch_invariance import run_on_clone
from ...validate.layer_check import is_library_code
from .block import (
    CU_SEQLENS,
    BlockKwargs,
    SequenceParallelBlock,
    SequenceShard,
    blocks_run_by,
    prefix_of,
    signature,
    tokens_in,
)
from .forward import BlockTrace, Stage
from .partition import Partition

ITEMS, RANKS = 2, 3  # one item would hide which axis holds the tokens
SAME_ON_A_SHARD = (Tensor.dim, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]
INTERMEDIATE_ESCAPES = "it uses something from inside a block"


class ValidationResult(NamedTuple):
    trace: BlockTrace
    profile: TowerProfile


def validate_sequence_parallel(model: nn.Module, shared: list[Any], call: Call) -> ValidationResult:
    """Validate `call`, or raise Unsupported. Random numbers, branches and mutation are left to batch invariance."""

    def validate(_: nn.Module, call: Call, items: Items) -> ValidationResult:
        tracer = _Tracer()
        with tracer, blocks_run_by(tracer.run_block), attend.one_call(None):
            output = call.run()
        trace = tracer.finish(output)
        return ValidationResult(trace, _profile(tracer.calls, trace, call, items))

    return run_on_clone(model, shared, call, ITEMS, validate)


class _BlockCall(NamedTuple):
    block: SequenceParallelBlock
    shape: torch.Size
    kwargs: BlockKwargs
    key_width: int


class _Tracer(TorchFunctionMode):
    """Labels each tensor that a block makes with its stage (the index of that call), and sees who reads it.

    A block's output may go straight into the next block. If anything else reads it, the ranks will all-gather it.
    An intermediate is never gathered, so a read outside its stage fails the validation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_BlockCall] = []  # the finished ones, so its length is the current stage
        self.outputs, self.intermediates = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # tensor -> stage
        self.stages_to_gather: set[int] = set()
        self.block_input: Tensor | None = None  # None outside the blocks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [] if func in SAME_ON_A_SHARD else pytree.tensors((args, kwargs))
        self._note_reads([x for x in operands if x is not self.block_input])
        result = func(*args, **(kwargs or {}))
        if self.block_input is not None:
            for x in pytree.tensors(result):
                if not any(x is operand for operand in operands):
                    self.intermediates[x] = len(self.calls)
        return result

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            if x in self.outputs:
                self.stages_to_gather.add(self.outputs[x])
            elif x in self.intermediates and (self.block_input is None or self.intermediates[x] != len(self.calls)):
                raise Unsupported(INTERMEDIATE_ESCAPES)

    def run_block(self, block: SequenceParallelBlock, x: Tensor, kwargs: BlockKwargs) -> Any:
        stage = len(self.calls)
        is_previous_output = x in self.outputs and self.outputs[x] == stage - 1
        self._note_reads(pytree.tensors(kwargs) + ([] if is_previous_output else [x]))
        if stage and not is_previous_output:
            self.stages_to_gather.add(stage - 1)
        self.block_input = x
        before = x.clone()
        output = block.run(x, **kwargs)
        tokens = tokens_in(output)
        if tokens is x or not torch.equal(x, before):
            raise Unsupported("a block changes its input in place")
        if self.calls and x.shape != self.calls[0].shape:
            raise Unsupported("the shape of its tokens changes from block to block")
        prefix = prefix_of(self.calls[0].kwargs if self.calls else kwargs, x.shape[-2])
        key_width = _simulate_ranks(block, x, kwargs, prefix, tokens)
        self.calls.append(_BlockCall(block, x.shape, kwargs, key_width))
        self.block_input, self.outputs[tokens] = None, stage
        return output

    def finish(self, output: Any) -> BlockTrace:
        """Return the trace of the call that gave `output`."""
        if not self.calls:
            raise Unsupported("it runs no stack of transformer blocks")
        if any(x in self.intermediates and x not in self.outputs for x in pytree.flatten(output).tensors):
            raise Unsupported(INTERMEDIATE_ESCAPES)
        _check_known({module for call in self.calls for module in call.block.block.modules()})
        # A block's output that is still alive is held by `output` or by the model, and may be read later.
        to_gather = {*self.stages_to_gather, *self.outputs.values(), len(self.calls) - 1}
        first, total = self.calls[0].kwargs, self.calls[0].shape[-2]
        stages = []
        for index, call in enumerate(self.calls):
            has_first_segments = first.get(CU_SEQLENS) is not None and call.kwargs.get(CU_SEQLENS) is first[CU_SEQLENS]
            stages.append(Stage(call.block.number, call.key_width, index in to_gather, has_first_segments))
        signatures = frozenset((index, signature(call.kwargs, total)) for index, call in enumerate(self.calls))
        return BlockTrace(tuple(stages), prefix_of(first, total), signatures)


def _check_known(modules: set[nn.Module]) -> None:
    """Refuse unknown code. It may depend on its number of tokens, now a shard's, and only one size is validated."""
    for module in sorted(modules, key=lambda module: type(module).__name__):
        is_known = is_library_code(type(module).forward) or plan_for(module)
        replacement = vars(module).get("forward")
        if not is_known or (replacement and not is_our_override(replacement)):
            raise Unsupported(f"{type(module).__name__} has a forward of its own; see register_plan()")


def _simulate_ranks(block: SequenceParallelBlock, x: Tensor, kwargs: BlockKwargs, prefix: int, want: Tensor) -> int:
    """Raise Unsupported unless each rank gets its shard of `want`. Return the width of a token's keys and values.

    The ranks run in turn, twice. The first pass only collects the keys and values that each sends to the others.
    """
    partition = Partition.of(x.shape[-2], prefix, RANKS)
    sent: list[Tensor] = []

    def all_gather(gathered: Tensor, local: Tensor) -> None:
        if len(sent) < RANKS:  # the first pass
            sent.append(local)
            gathered.zero_()
        else:
            torch.cat(sent, out=gathered)

    def run(rank: int) -> Tensor:
        local = partition.cut(x, -2, rank).contiguous()
        return tokens_in(SequenceShard(partition, rank, kwargs, all_gather).run(block, local))

    for rank in range(RANKS):
        run(rank)
    wanted = (partition.cut(want, -2, rank) for rank in range(RANKS))
    if not all(tolerances.is_close(run(rank), part, tolerances.TOWER) for rank, part in enumerate(wanted)):
        raise Unsupported("a block mixes its tokens outside attention, or depends on their places")
    return sent[0].shape[2:].numel()


def _profile(block_calls: list[_BlockCall], trace: BlockTrace, call: Call, items: Items) -> TowerProfile:
    sizes, shape = sizes_of(call, items), block_calls[0].shape
    frames = sum(size.frames for size in sizes)
    all_cu_seqlens = [block_call.kwargs.get(CU_SEQLENS) for block_call in block_calls]
    segment_counts = [len(sizes) if cu_seqlens is None else len(cu_seqlens) - 1 for cu_seqlens in all_cu_seqlens]
    without_windows = [stage for stage, count in zip(trace.stages, segment_counts) if count <= frames]
    return TowerProfile(
        tokens_per_unit=shape[:-1].numel() / sum(size.units for size in sizes),
        blocks=len(block_calls),
        flops_per_token=2 * sum(p.numel() for block_call in block_calls for p in block_call.block.block.parameters()),
        flops_per_pair=2 * sum(stage.key_width for stage in without_windows),
        by_frame=min(segment_counts) >= frames,
        key_width=max(stage.key_width for stage in trace.stages),
        exchanges=sum(not stage.has_first_segments for stage in trace.stages),
        exchanges_within_frames=sum(stage.has_first_segments for stage in without_windows),
        width=shape[-1],
        outputs=sum(stage.gathers_output for stage in trace.stages),
    )
