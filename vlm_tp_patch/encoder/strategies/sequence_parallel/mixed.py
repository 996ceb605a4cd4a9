"""A call whose dearest items are divided by tokens, while the others are shared out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....distributed.group import Group
from ....distributed.sync import Unsupported, run_on_all_ranks
from ... import pytree
from ...inspect.joins import OutputLayout, Shares


def join(group: Group, outputs: list[Any], groups: Shares, costs: Sequence[int], layout: OutputLayout) -> Any:
    """The call's output, from that of each group of its items. It empties `outputs`, to free each tensor early."""

    def step() -> Any:
        parts = list(map(pytree.flatten, outputs))
        outputs.clear()
        if any(part.outline != parts[0].outline or len(part.tensors) != len(layout.joins) for part in parts):
            raise Unsupported("the form of its output depends on the batch")
        joined = [own.join([part.tensors.pop(0) for part in parts], groups, costs) for own in layout.joins]
        return pytree.unflatten(parts[0].outline, joined, layout.classes)

    return run_on_all_ranks(group, step)[0]
