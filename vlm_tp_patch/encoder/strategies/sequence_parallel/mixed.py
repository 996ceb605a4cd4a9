"""A call whose dearest items are divided by tokens, while the others are shared out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....distributed.group import Ranks
from ....distributed.sync import Indivisible, together
from ... import pytree
from ...inspect.joins import Joining, Shares


def join(ranks: Ranks, outputs: list[Any], groups: Shares, costs: Sequence[int], joining: Joining) -> Any:
    """The call's output, from that of each group of its items. It empties `outputs`, to free each tensor early."""

    def step() -> Any:
        parts = list(map(pytree.take_apart, outputs))
        outputs.clear()
        if any(part.outline != parts[0].outline or len(part.tensors) != len(joining.joins) for part in parts):
            raise Indivisible("the form of its output depends on the batch")
        joined = [own.join([part.tensors.pop(0) for part in parts], groups, costs) for own in joining.joins]
        return pytree.put_together(parts[0].outline, joined, joining.classes)

    return together(ranks, step)[0]
