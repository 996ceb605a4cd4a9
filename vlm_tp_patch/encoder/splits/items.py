"""Data mode: each rank encodes a share of the input, and one all-gather joins the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import trees
from ..ranks.group import Ranks

# Arguments that only a tower with packed patches takes: one row for each image.
GRID, SIZES = "grid_thw", "image_sizes"


class PeerError(RuntimeError):
    """Another rank failed while this one was waiting for it."""


class Indivisible(Exception):
    """The tower's output can't be put together from shares. Raised on all ranks alike."""


def assign(costs: Sequence[int], size: int) -> list[list[int]]:
    """Deal items to `size` ranks: in runs if they cost the same, else dearest first."""
    if len(set(costs)) <= 1:
        ends = [-(-len(costs) * rank // size) for rank in range(size + 1)]
        return [list(range(a, b)) for a, b in zip(ends, ends[1:])]
    shares: list[list[int]] = [[] for _ in range(size)]
    loads = [0] * size
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        rank = loads.index(min(loads))
        shares[rank].append(item)
        loads[rank] += costs[item]
    return [sorted(share) for share in shares]


def collect(ranks: Ranks, work: Callable[[], Any], device: torch.device) -> list[Any]:
    """Run `work` on every rank and give every rank all the results.

    The ranks first swap their results' shapes, or their errors. So a rank with nothing to do needs
    no dummy input, and a failure is raised everywhere instead of leaving the others in the gather.
    On a GPU this swap overlaps the encoder's kernels.
    """
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outline = trees.on_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), result)
    reports = ranks.exchange((failure and f"{type(failure).__name__}: {failure}", outline))
    if failure is not None:
        raise failure
    for rank, (problem, _) in enumerate(reports):
        if problem:
            raise PeerError(f"the vision encoder failed on rank {rank}: {problem}")

    mine, everyone = trees.leaves(result), [trees.leaves(outline) for _, outline in reports]
    for dtype in dict.fromkeys(x.dtype for leaves in everyone for x in leaves if torch.is_tensor(x)):
        slots = [[i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.dtype == dtype] for leaves in everyone]
        lengths = [[leaves[i].numel() for i in own] for leaves, own in zip(everyone, slots)]
        width = max(map(sum, lengths))
        parts = [mine[i].reshape(-1).to(device) for i in slots[ranks.rank]]
        if sum(lengths[ranks.rank]) < width or not parts:
            parts.append(torch.zeros(width - sum(lengths[ranks.rank]), dtype=dtype, device=device))
        rows = ranks.all_gather(parts[0] if len(parts) == 1 else torch.cat(parts)).view(ranks.size, width)
        for row, leaves, own, sizes in zip(rows, everyone, slots, lengths):
            for i, piece in zip(own, row[: sum(sizes)].split(sizes)):
                leaves[i] = piece.view(leaves[i].shape)
    return [trees.rebuild(outline, leaves) for (_, outline), leaves in zip(reports, everyone)]


def share_items(
    ranks: Ranks, costs: Sequence[int], encode: Callable[[list[int]], Any], device: torch.device
) -> list[torch.Tensor]:
    """`encode` turns a list of item numbers into one tensor each. Returns all of them, in order."""
    shares = assign(costs, ranks.size)
    mine = shares[ranks.rank]
    results = collect(ranks, lambda: list(encode(mine)) if mine else [], device)
    if [len(result) for result in results] != [len(share) for share in shares]:
        raise Indivisible("the encoder does not return one tensor for each item")
    found = {item: out for share, result in zip(shares, results) for item, out in zip(share, result)}
    return [found[item] for item in range(len(costs))]


@dataclass
class Batch:
    """The arguments of one tower call, seen as independent images or tiles."""

    arguments: dict[str, Any]
    rows: dict[str, list[int]]  # argument -> how many of its rows each item has
    costs: list[int]
    packed_dim: int | None = None  # where a packing tower strings its outputs together

    @classmethod
    def of(cls, arguments: dict[str, Any], declared: Sequence[str]) -> Batch | None:
        """Recognise a call, whose first argument holds the pixels. None if its items can't be told apart.

        `declared` are the arguments that the method names; it may swallow others unread.
        """
        first, pixels = next(iter(arguments.items()), ("", None))
        if not isinstance(pixels, torch.Tensor) or pixels.dim() < 2:
            return None
        if GRID in declared and arguments.get(GRID) is not None:
            costs = arguments[GRID].prod(-1).tolist()
            batch = cls(arguments, {first: costs, GRID: [1] * len(costs)}, costs, 0)
        elif pixels.dim() != 4:
            return None
        elif SIZES in declared:
            if arguments.get(SIZES) is None:
                return None
            costs = [int(height) * int(width) for height, width in arguments[SIZES]]
            batch = cls(arguments, dict.fromkeys((first, SIZES), [1] * len(costs)), costs, 1)
        else:
            ones = [1] * len(pixels)
            # A two-dimensional mask may be tokens by tokens, even if that equals the batch size.
            per_item = [k for k, v in arguments.items() if torch.is_tensor(v) and v.dim() > 2 and k != "attn_mask"]
            batch = cls(arguments, dict.fromkeys(per_item, ones), ones)
        for name, value in arguments.items():
            if name in batch.rows:
                if len(value) != sum(batch.rows[name]):
                    return None
            elif any(map(torch.is_tensor, trees.leaves(value))):
                return None
        return batch

    def run(self, ranks: Ranks, tower: Callable[[dict[str, Any]], Any], device: torch.device) -> Any:
        """What `tower(arguments)` returns, with each rank computing its share."""
        shares = assign(self.costs, ranks.size)
        mine = shares[ranks.rank]
        own = {name: take(self.arguments[name], rows, mine) for name, rows in self.rows.items()} if mine else {}
        results = collect(ranks, lambda: tower({**self.arguments, **own}) if mine else None, device)
        results, shares = [r for r, share in zip(results, shares) if share], [share for share in shares if share]
        outputs = [trees.leaves(result) for result in results]
        if len(set(map(len, outputs))) > 1:
            raise Indivisible("the form of its output depends on the batch")
        return trees.rebuild(results[0], [self._join(column, shares) for column in zip(*outputs)])

    def run_empty(self, tower: Callable[[dict[str, Any]], Any]) -> Any:
        """Most towers can't reshape an empty batch, so one blank item shows the form of the output."""
        blank = {name: self.arguments[name].new_zeros(1, *self.arguments[name].shape[1:]) for name in self.rows}
        return trees.on_tensors(lambda x: x[:0], tower({**self.arguments, **blank}))

    def _join(self, outputs: Sequence[Any], shares: list[list[int]]) -> Any:
        if all(map(trees.is_constant, outputs)) and len(set(outputs)) == 1:
            return outputs[0]
        dim = self.packed_dim or 0
        if not all(torch.is_tensor(x) and x.dim() > dim for x in outputs):
            raise Indivisible("it returns something that describes the whole batch")
        loads = [sum(self.costs[i] for i in share) for share in shares]
        rows, load = (1, 1) if self.packed_dim is None else (outputs[0].shape[dim], loads[0])
        if (
            len({(x.shape[:dim], x.shape[dim + 1 :]) for x in outputs}) > 1
            or any(x.shape[dim] * load != rows * own for x, own in zip(outputs, loads))
            or any(cost * rows % load for cost in self.costs)
        ):
            raise Indivisible("its output does not grow in step with its input")
        if len(set(self.costs)) == 1:
            return torch.cat(list(outputs), dim)
        pieces: dict[int, torch.Tensor] = {}
        for x, share in zip(outputs, shares):
            pieces.update(zip(share, x.split([self.costs[i] * rows // load for i in share], dim)))
        return torch.cat([pieces[i] for i in sorted(pieces)], dim)


def take(value: Any, rows: Sequence[int], items: list[int]) -> Any:
    """The part of a tensor or list that belongs to `items` (ascending), where item i has rows[i] rows."""
    if items[-1] - items[0] == len(items) - 1:
        return value[sum(rows[: items[0]]) : sum(rows[: items[-1] + 1])]
    parts = [take(value, rows, [item]) for item in items]
    return torch.cat(parts) if torch.is_tensor(value) else [row for part in parts for row in part]
