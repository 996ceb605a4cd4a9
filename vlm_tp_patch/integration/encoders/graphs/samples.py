"""Chooses sample batches that fall into each of vLLM's token budgets."""

from __future__ import annotations

from collections.abc import Sequence


def batch_for_each(budgets: Sequence[int], tokens: Sequence[int], max_items: int) -> dict[int, list[int]]:
    """Return, for each budget that some batch is padded to, a small such batch, as indices into the items' `tokens`.

    A budget that no batch reaches is left out, as most are for a model whose images all have the same tokens.
    """
    ascending = sorted(range(len(tokens)), key=tokens.__getitem__)
    found: dict[int, list[int]] = {}
    for budget in budgets:
        below, batch, total = max(found, default=0), list[int](), 0
        while total <= below and len(batch) < max_items:
            fitting = [item for item in ascending if 0 < tokens[item] <= budget - total]
            if not fitting:
                break
            batch.append(next((item for item in fitting if total + tokens[item] > below), fitting[-1]))
            total += tokens[batch[-1]]
        if total > below:
            found[budget] = batch
    return found


def several_items(tokens: Sequence[int], budget: int, max_items: int) -> list[int]:
    """Return as many different items as fit in `budget`, in no order of size: vLLM sorts them, and has to undo that."""
    batch: list[int] = []
    for item in sorted(range(len(tokens)), key=tokens.__getitem__)[:max_items]:
        if sum(tokens[each] for each in batch) + tokens[item] <= budget:
            batch.append(item)
    return batch[1::2] + batch[::2]
