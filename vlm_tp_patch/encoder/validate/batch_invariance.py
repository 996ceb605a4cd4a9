"""The trial that lets a form of call be shared: a stand-in tower encodes some items together, and then in parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ...distributed.sync import Unsupported, cause
from .. import pytree
from ..call import Call
from ..inspect.items import Items, assign_items, pictures_in
from ..inspect.joins import Concat, OutputLayout, Shares
from . import sample, tolerances
from .clone import clone_tower, exact_arithmetic
from .dataflow import PixelFlow
from .randomness import EveryRandomState

T = TypeVar("T")


class Crashed(Unsupported):
    """The trial raised an error, for which the call's own input may be to blame."""


class Proof(NamedTuple):
    layout: OutputLayout
    of_unequal_items: bool


class _Run(NamedTuple):
    output: pytree.Flattened
    from_pixels: list[bool]  # for each of its tensors


def try_sharing(model: nn.Module, shared: Any, call: Call, items: Items, count: int, size: int) -> Proof:
    """With `count` items, at least 3, on `size` ranks. Raises Unsupported."""

    def trial(stand_in: nn.Module, call: Call, items: Items) -> Proof:
        shares = _unequal_shares(items.costs, size)
        whole, *parts = (_run(stand_in, call, items, share) for share in (range(count), *shares))
        return Proof(_judge(whole, parts, shares, items.costs), items.are_unequal)

    return on_stand_in(model, shared, call, items, count, trial)


def on_stand_in(
    model: nn.Module, shared: Any, call: Call, items: Items, count: int, trial: Callable[[nn.Module, Call, Items], T]
) -> T:
    """`trial` of a stand-in, and a call of it on `count` made-up items. `shared` is not copied with the model."""
    patch = getattr(vars(model).get("config"), "patch_size", 0)
    try:
        with exact_arithmetic(call.pixels.device):
            stand_in = clone_tower(model, [shared])
            call, items = sample.make_sample(call, items, count, patch if isinstance(patch, int) else 0)
            return trial(stand_in, call._replace(function=getattr(stand_in, call.method)), items)
    except Unsupported as reason:
        kind, refusal = Unsupported, str(reason)
    except Exception as error:
        kind, refusal = Crashed, f"it does not run on trial items ({cause(error).splitlines()[0][:200]})"
    raise kind(refusal)  # out here, so that no traceback keeps the stand-in


def _unequal_shares(costs: Sequence[int], size: int) -> Shares:
    """Those that the ranks would get, with the last item on its own. Equal lengths would hide a wrong axis."""
    last = len(costs) - 1
    shares = list(filter(None, assign_items(costs, min(size, last))))
    apart = list(filter(None, ([item for item in share if item != last] for share in shares)))
    return [*apart, [last]] if max(map(len, apart)) > 1 else shares


def _run(stand_in: nn.Module, whole: Call, items: Items, chosen: Sequence[int]) -> _Run:
    call = items.call_for(whole, chosen)
    inputs, buffers = pytree.tensors(call.arguments), list(stand_in.buffers())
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


def _judge(whole: _Run, parts: list[_Run], shares: Shares, costs: Sequence[int]) -> OutputLayout:
    if any(part.output.outline != whole.output.outline for part in parts):
        raise Unsupported("the form of its output depends on the batch")
    rebuilt = pytree.flatten(pytree.unflatten(*whole.output))
    if rebuilt.outline != whole.output.outline or any(
        a is not b for a, b in zip(rebuilt.tensors, whole.output.tensors)
    ):
        raise Unsupported("its output can't be rebuilt")
    if not any(whole.from_pixels):
        raise Unsupported("no tensor of its output could be traced to the pixels")
    pieces = zip(*(part.output.tensors for part in parts))
    joins = [_find_join(*each, shares, costs) for each in zip(whole.output.tensors, whole.from_pixels, pieces)]
    return OutputLayout(tuple(joins), whole.output.classes)


def _find_join(
    want: torch.Tensor, from_pixels: bool, pieces: Sequence[torch.Tensor], shares: Shares, costs: Sequence[int]
) -> Concat:
    if type(want) not in (torch.Tensor, nn.Parameter) or want.layout != torch.strided:
        raise Unsupported("it returns a special kind of tensor")
    for join in Concat.candidates(want.shape, costs):
        try:
            got = join.join(pieces, shares, costs)
        except Unsupported:
            continue
        if got.shape != want.shape:
            continue
        if join.axis is None:
            if from_pixels or not torch.equal(got, want):
                break
            return join
        rows = join.rows([piece.shape for piece in pieces], shares, costs)
        got_items, wanted_items = got.split(rows, join.axis), want.split(rows, join.axis)
        if not all(tolerances.is_close(a, b, tolerances.TOWER) for a, b in zip(got_items, wanted_items)):
            raise Unsupported("its items affect each other, or their outputs do not follow each other")
        first, second = (item.narrow(join.axis, 0, min(rows[:2])) for item in wanted_items[:2])
        if from_pixels and want.numel() and tolerances.is_close(first, second, tolerances.DISTINCT):
            raise Unsupported("different items gave the same output, so the trial shows nothing")
        return join
    raise Unsupported("it returns something that is not one part for each item")
