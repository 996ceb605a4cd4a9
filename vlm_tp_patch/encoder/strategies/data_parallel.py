"""The items split: each rank encodes its share of the images, tiles or clips, and an all-gather joins the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...distributed.group import Ranks
from ...distributed.ragged import Packet, Slot
from ...distributed.sync import Indivisible, together, working_alone
from .. import pytree
from ..call import Call
from ..inspect.items import Items, deal
from ..inspect.joins import Joining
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
    joining: Joining
    expected: Packet | None  # what the last call of this shape sent


class _Parcel:
    """One all-gather, with all the memory that it needs."""

    def __init__(self, ranks: Ranks, packet: Packet, mine: Sequence[torch.Tensor]) -> None:
        self.ranks, self.packet, self.own = ranks, packet, packet.pack(ranks.rank, mine)
        self.rows = self.own.new_empty(ranks.size, len(self.own))

    @classmethod
    def agreed(cls, ranks: Ranks, packet: Packet, mine: Sequence[torch.Tensor]) -> _Parcel:
        return together(ranks, lambda: cls(ranks, packet, mine))[0]

    def deliver(self, use: Callable[[list[list[torch.Tensor]]], T]) -> T:
        """`use(each rank's tensors)`. That allocates too, so the ranks agree on it."""
        self.ranks.gather_into(self.rows.view(-1), self.own)
        del self.own
        return together(self.ranks, lambda: use(self.packet.unpack(self.rows)))[0]


def share_call(ranks: Ranks, call: Call, sharing: Sharing, compute: Callable[[Call], Any]) -> tuple[Any, Packet | None]:
    """What `compute` returns for the chosen items, and the packet if one carried it all.

    Raises Indivisible, on all ranks, if what a trial has shown does not hold.
    """
    items, chosen, joining, expected = sharing
    costs, device = items.only(chosen).costs, call.pixels.device
    shares = deal(costs, ranks.size)
    mine, busy = [chosen[n] for n in shares[ranks.rank]], [rank for rank, share in enumerate(shares) if share]
    busy_shares = [shares[rank] for rank in busy]

    def encode() -> tuple[list[torch.Tensor], Encoded, _Parcel | None]:
        output = pytree.Parts(b"", [], joining.classes)
        if mine:
            with working_alone():
                output = pytree.take_apart(compute(items.call_for(call, mine)))
            if len(output.tensors) != len(joining.joins) or output.classes != joining.classes:
                raise Indivisible("the form of its output is not that of its trial")
        slots, parcel = list(map(Slot.of, output.tensors)), None
        if expected is not None and expected.device == device and expected.slots[ranks.rank] == slots:
            parcel = _Parcel(ranks, expected, output.tensors)
        return output.tensors, Encoded(output.outline, slots, parcel is not None), parcel

    (tensors, _, early), told = together(ranks, encode, lambda own: own[1])
    if len({(told[rank].outline, *(slot.dtype for slot in told[rank].slots)) for rank in busy}) > 1:
        raise Indivisible("the form of its output depends on the batch")
    joined: list[torch.Tensor] = []

    def join(received: list[list[torch.Tensor]]) -> Any:
        for pieces in zip(*(received[rank] for rank in busy)):
            joined.append(joining.joins[len(joined)].join(pieces, busy_shares, costs))
        complete = len(joined) == len(joining.joins)
        return pytree.put_together(told[busy[0]].outline, joined, joining.classes) if complete else None

    if early is not None and all(own.is_packed for own in told):
        return early.deliver(join), expected
    del early
    rounds = list(_rounds([told[rank].slots for rank in busy], ranks.size))
    for some in rounds:
        result = _Parcel.agreed(ranks, Packet([own.slots[some] for own in told], device), tensors[some]).deliver(join)
    return result, Packet([own.slots for own in told], device) if len(rounds) == 1 else None


def share_by_contract(
    ranks: Ranks,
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
    shares = deal(costs, ranks.size)
    mine, random = shares[ranks.rank], RandomState(device)

    def encode_mine() -> list[torch.Tensor]:
        with working_alone(), ranks.forbid_collectives(), without_collectives(foreign_hooks(hook_tables)):
            outputs = list(encode(mine)) if mine else []
        if random.has_moved():  # the ranks' generators would drift apart
            raise Indivisible("it draws random numbers")
        if len(outputs) != len(mine) or not all(map(torch.is_tensor, outputs)):
            raise Indivisible("it does not return one tensor for each item")
        return outputs

    def in_order(received: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        found = {item: output for share, own in zip(shares, received) for item, output in zip(share, own)}
        return [found[item].clone() if copies else found[item] for item in range(len(costs))]

    try:
        outputs, slots = together(ranks, encode_mine, lambda own: list(map(Slot.of, own)))
    except Indivisible:
        random.restore()
        raise
    return _Parcel.agreed(ranks, Packet(slots, device), outputs).deliver(in_order)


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


def run_empty(one_blank: Call, joining: Joining) -> Any:
    """Most towers can't reshape an empty batch, so the output for one blank item shows its form."""
    outline, tensors, classes = pytree.take_apart(one_blank.run())
    emptied = [x if join.axis is None else x.narrow(join.axis, 0, 0) for x, join in zip(tensors, joining.joins)]
    return pytree.put_together(outline, emptied, classes)
