"""Validates that a tower treats its items independently: a clone encodes some items together, and then in shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ...distributed.sync import Retry, Unsupported, cause, is_out_of_memory
from .. import pytree
from ..call import Call
from ..inspect.items import Items, assign_items, find_items, pictures_in
from ..inspect.joins import Concat, OutputLayout, Shards
from . import sample, tolerances
from .clone import clone_tower, exact_arithmetic
from .dataflow import PixelFlow
from .randomness import EveryRandomState

T = TypeVar("T")
MIN_ITEMS = 3  # for shards of unequal lengths


class BatchInvariance(NamedTuple):
    layout: OutputLayout
    covers_unequal_items: bool


class _Run(NamedTuple):
    output: pytree.Flattened
    from_pixels: list[bool]  # for each of its tensors


def validate_batch_invariance(
    model: nn.Module, shared: list[Any], call: Call, num_items: int, world_size: int
) -> BatchInvariance:
    """Validate calls like `call`, with at least MIN_ITEMS synthetic items. Raises Unsupported."""

    def validate(clone: nn.Module, call: Call, items: Items) -> BatchInvariance:
        shards = _unequal_shards(items.costs, world_size)
        full, *parts = (_run(clone, call, items, shard) for shard in (range(num_items), *shards))
        return BatchInvariance(_find_layout(full, parts, shards, items.costs), items.are_unequal)

    return run_on_clone(model, shared, call, num_items, validate)


def run_on_clone(
    model: nn.Module, shared: list[Any], call: Call, num_items: int, validate: Callable[[nn.Module, Call, Items], T]
) -> T:
    """Call `validate` with a clone of `model`, and a call of it on synthetic items. `shared` objects are not copied."""
    patch = getattr(vars(model).get("config"), "patch_size", 0)
    try:
        with exact_arithmetic(call.pixels.device):
            clone = clone_tower(model, shared)
            call, items = sample.make_sample(call, find_items(call), num_items, patch if isinstance(patch, int) else 0)
            return validate(clone, call._replace(function=getattr(clone, call.method)), items)
    except Unsupported as refusal:
        reason, retry = str(refusal), Retry.NEVER
    except Exception as error:
        reason = f"it does not run on synthetic items ({cause(error).splitlines()[0][:200]})"
        retry = Retry.NEXT_CALL if is_out_of_memory(error) else Retry.OTHER_INPUT
    raise Unsupported(reason, retry)  # out here, so that no traceback keeps the clone alive


def _unequal_shards(costs: Sequence[int], world_size: int) -> Shards:
    """Return the ranks' shards, with the last item on its own. Equal lengths would hide a wrong axis."""
    last = len(costs) - 1
    shards = list(filter(None, assign_items(costs, min(world_size, last))))
    without_last = list(filter(None, ([item for item in shard if item != last] for shard in shards)))
    return [*without_last, [last]] if max(map(len, without_last)) > 1 else shards


def _run(clone: nn.Module, full_call: Call, items: Items, chosen: Sequence[int]) -> _Run:
    call = items.call_for(full_call, chosen)
    inputs, buffers = pytree.tensors(call.arguments), list(clone.buffers())
    before = {id(x): x.clone() for x in (*inputs, *buffers)}
    random = EveryRandomState(call.pixels.device)
    with PixelFlow(call.arguments[name] for name in pictures_in(call, items.rows)) as flow:
        output = pytree.flatten(call.run())

    if random.has_moved():
        raise Unsupported("it draws random numbers")
    if not all(torch.equal(x, before[id(x)]) for x in inputs):
        raise Unsupported("it changes its input in place")
    if not all(torch.allclose(x, before[id(x)], 0, 0, equal_nan=True) for x in buffers):
        raise Unsupported("it updates its buffers")
    if flow.steers_python:
        raise Unsupported("it branches on values that come from the pixels")
    return _Run(output, [flow.reaches(x) for x in output.tensors])


def _find_layout(full: _Run, parts: list[_Run], shards: Shards, costs: Sequence[int]) -> OutputLayout:
    if any(part.output.outline != full.output.outline for part in parts):
        raise Unsupported("the structure of its output depends on the batch")
    rebuilt = pytree.flatten(pytree.unflatten(*full.output))
    if rebuilt.outline != full.output.outline or any(a is not b for a, b in zip(rebuilt.tensors, full.output.tensors)):
        raise Unsupported("its output can't be rebuilt")
    if not any(full.from_pixels):
        raise Unsupported("no tensor of its output could be traced to the pixels")
    pieces = zip(*(part.output.tensors for part in parts))
    concats = [_find_concat(*each, shards, costs) for each in zip(full.output.tensors, full.from_pixels, pieces)]
    return OutputLayout(tuple(concats), full.output.classes)


def _find_concat(
    want: torch.Tensor, from_pixels: bool, pieces: Sequence[torch.Tensor], shards: Shards, costs: Sequence[int]
) -> Concat:
    """Return the way in which the shards' `pieces` make up `want`."""
    if type(want) not in (torch.Tensor, nn.Parameter) or want.layout != torch.strided:
        raise Unsupported("it returns a special kind of tensor")
    for concat in Concat.candidates(want.shape, costs):
        try:
            got = concat.join(pieces, shards, costs)
        except Unsupported:
            continue
        if got.shape != want.shape:
            continue
        if concat.axis is None:
            if from_pixels or not torch.equal(got, want):
                break
            return concat
        rows = concat.rows([piece.shape for piece in pieces], shards, costs)
        got_items, wanted_items = got.split(rows, concat.axis), want.split(rows, concat.axis)
        if not all(tolerances.is_close(a, b, tolerances.TOWER) for a, b in zip(got_items, wanted_items)):
            raise Unsupported("its items affect each other, or their outputs do not follow each other")
        first, second = (item.narrow(concat.axis, 0, min(rows[:2])) for item in wanted_items[:2])
        if from_pixels and want.numel() and tolerances.is_close(first, second, tolerances.DISTINCT):
            raise Unsupported("different items gave the same output, so validation shows nothing")
        return concat if want.is_contiguous() else replace(concat, dim_order=want.dim_order())
    raise Unsupported("it returns something that is not one part for each item")
