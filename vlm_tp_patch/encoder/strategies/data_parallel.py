"""The items split: each rank encodes its share of the images, tiles or clips, and an all-gather joins the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...distributed.group import Group
from ...distributed.ragged import Packet, Slot
from ...distributed.sync import Unsupported, on_local_shard, run_on_all_ranks
from .. import pytree
from ..call import Call
from ..inspect.items import Items, assign_items
from ..inspect.joins import OutputLayout
from ..validate.randomness import RandomState
from ..validate.user_hooks import foreign_hooks, without_collectives

T = TypeVar("T")
MOST_BYTES = 2**28  # in one all-gather, unless one tensor is larger: every layer's output would double the peak


class Encoded(NamedTuple):
    """What a rank tells the others of its share's output, so that an idle rank needs no dummy input."""

    outline: bytes
    slots: list[Slot]
    is_packed: bool  # already, as the last call of this shape was


class Sharing(NamedTuple):
    items: Items
    chosen: Sequence[int]  # those that are shared out
    layout: OutputLayout
    expected: Packet | None  # what the last call of this shape sent


class _Parcel:
    """One all-gather, with all the memory that it needs."""

    def __init__(self, group: Group, packet: Packet, mine: Sequence[torch.Tensor]) -> None:
        self.group, self.packet, self.own = group, packet, packet.pack(group.rank, mine)
        self.rows = self.own.new_empty(group.world_size, len(self.own))

    @classmethod
    def agreed(cls, group: Group, packet: Packet, mine: Sequence[torch.Tensor]) -> _Parcel:
        return run_on_all_ranks(group, lambda: cls(group, packet, mine))[0]

    def deliver(self, use: Callable[[list[list[torch.Tensor]]], T]) -> T:
        """`use(each rank's tensors)`. That allocates too, so the ranks agree on it."""
        self.group.all_gather_into(self.rows.view(-1), self.own)
        del self.own
        return run_on_all_ranks(self.group, lambda: use(self.packet.unpack(self.rows)))[0]


def share_call(group: Group, call: Call, sharing: Sharing, compute: Callable[[Call], Any]) -> tuple[Any, Packet | None]:
    """What `compute` returns for the chosen items, and the packet if one carried it all.

    Raises Unsupported, on all ranks, if what a trial has shown does not hold.
    """
    items, chosen, layout, expected = sharing
    costs, device = items.only(chosen).costs, call.pixels.device
    shares = assign_items(costs, group.world_size)
    mine, busy = [chosen[n] for n in shares[group.rank]], [rank for rank, share in enumerate(shares) if share]
    busy_shares = [shares[rank] for rank in busy]

    def encode() -> tuple[list[torch.Tensor], Encoded, _Parcel | None]:
        output = pytree.Flattened(b"", [], layout.classes)
        if mine:
            with on_local_shard():
                output = pytree.flatten(compute(items.call_for(call, mine)))
            if len(output.tensors) != len(layout.joins) or output.classes != layout.classes:
                raise Unsupported("the form of its output is not that of its trial")
        slots, parcel = list(map(Slot.of, output.tensors)), None
        if expected is not None and expected.device == device and expected.slots[group.rank] == slots:
            parcel = _Parcel(group, expected, output.tensors)
        return output.tensors, Encoded(output.outline, slots, parcel is not None), parcel

    (tensors, _, early), told = run_on_all_ranks(group, encode, lambda own: own[1])
    if len({(told[rank].outline, *(slot.dtype for slot in told[rank].slots)) for rank in busy}) > 1:
        raise Unsupported("the form of its output depends on the batch")
    joined: list[torch.Tensor] = []

    def join(received: list[list[torch.Tensor]]) -> Any:
        for pieces in zip(*(received[rank] for rank in busy)):
            joined.append(layout.joins[len(joined)].join(pieces, busy_shares, costs))
        complete = len(joined) == len(layout.joins)
        return pytree.unflatten(told[busy[0]].outline, joined, layout.classes) if complete else None

    if early is not None and all(own.is_packed for own in told):
        return early.deliver(join), expected
    del early
    rounds = list(_rounds([told[rank].slots for rank in busy], group.world_size))
    for some in rounds:
        result = _Parcel.agreed(group, Packet([own.slots[some] for own in told], device), tensors[some]).deliver(join)
    return result, Packet([own.slots for own in told], device) if len(rounds) == 1 else None


def share_by_contract(
    group: Group,
    costs: Sequence[int],
    encode: Callable[[list[int]], Any],
    device: torch.device,
    hook_tables: Sequence[dict[int, Any]],
    copies: bool = False,
) -> list[torch.Tensor]:
    """For the host's `encode`, which promises one tensor for each of the independent items that it is asked for.

    `hook_tables` are those of the modules that it may run. Without `copies`, any one of the results keeps the whole
    all-gather's memory.
    """
    shares = assign_items(costs, group.world_size)
    mine, random = shares[group.rank], RandomState(device)

    def encode_mine() -> list[torch.Tensor]:
        with on_local_shard(), group.forbid_collectives(), without_collectives(foreign_hooks(hook_tables)):
            outputs = list(encode(mine)) if mine else []
        if random.has_moved():  # the ranks' generators would drift apart
            raise Unsupported("it draws random numbers")
        if len(outputs) != len(mine) or not all(map(torch.is_tensor, outputs)):
            raise Unsupported("it does not return one tensor for each item")
        return outputs

    def in_order(received: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        found = {item: output for share, own in zip(shares, received) for item, output in zip(share, own)}
        return [found[item].clone() if copies else found[item] for item in range(len(costs))]

    try:
        outputs, slots = run_on_all_ranks(group, encode_mine, lambda own: list(map(Slot.of, own)))
    except Unsupported:
        random.restore()
        raise
    return _Parcel.agreed(group, Packet(slots, device), outputs).deliver(in_order)


def _rounds(slots: Sequence[Sequence[Slot]], size: int) -> Iterator[slice]:
    """Which of the output's tensors travel together."""
    start, total = 0, 0
    for index, column in enumerate(zip(*slots)):
        gathered = size * max(slot.nbytes for slot in column)
        if index > start and total + gathered > MOST_BYTES:
            yield slice(start, index)
            start, total = index, 0
        total += gathered
    yield slice(start, None)


def run_empty(one_blank: Call, layout: OutputLayout) -> Any:
    """Most towers can't reshape an empty batch, so the output for one blank item shows its form."""
    outline, tensors, classes = pytree.flatten(one_blank.run())
    emptied = [x if join.axis is None else x.narrow(join.axis, 0, 0) for x, join in zip(tensors, layout.joins)]
    return pytree.unflatten(outline, emptied, classes)
