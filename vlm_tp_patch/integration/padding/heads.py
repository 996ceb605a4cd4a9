"""Places attention heads so that every rank has equally many.

Each KV head appears once or more, each copy with part of its query heads. The other places hold zeros. With 9 query
heads and 3 KV heads on two ranks:

    KV heads      0      1    |   2      -
    query heads 0 1 2  3 4 5  | 6 7 8  - - -
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple, Optional

Sources = tuple[Optional[int], ...]  # for each padded head, the checkpoint's head; None for zeros
CANDIDATES = 3  # numbers of KV heads on a rank that are tried, from the smallest


class Heads(NamedTuple):
    """The heads of one kind of attention layer."""

    queries: int
    kv: int
    width: int = 1

    def fits(self, size: int) -> bool:
        return not self.queries % size and kv_heads_fit(self.kv, size)

    def sources(self, padded: Heads) -> tuple[Sources, Sources]:
        """Return where the query heads and the KV heads of `padded` come from."""
        group, places = self.queries // self.kv, padded.queries // padded.kv
        copies = -(-group // places)
        kv = tuple(at // copies if at < self.kv * copies else None for at in range(padded.kv))
        queries = (
            None if head is None or member >= group else head * group + member
            for at, head in enumerate(kv)
            for member in range(at % copies * places, (at % copies + 1) * places)
        )
        return tuple(queries), kv


def kv_heads_fit(count: int, size: int) -> bool:
    """Return whether stock can shard so many KV heads. It replicates them if there are fewer than ranks."""
    return not (count % size and size % count)


def place(kinds: Collection[Heads], size: int) -> tuple[dict[int, int], dict[int, int]]:
    """Return the padded number for each number of query heads, and for each of KV heads.

    Kinds of layer with the same number keep it in common, since it may be one field of the config. The smallest KV
    cache wins, and then the fewest heads. But vLLM wastes cache unless each kind's pages divide the largest.
    """
    counts = sorted({kind.kv for kind in kinds})
    candidates = [[n for n in range(count, count + CANDIDATES * size) if kv_heads_fit(n, size)] for count in counts]
    options = []
    for choice in itertools.product(*candidates):
        kv = dict(zip(counts, choice))
        queries = {kind.queries: _query_heads(kind.queries, kinds, kv, size) for kind in kinds}
        pages = [max(1, kv[kind.kv] // size) * kind.width for kind in kinds]
        cost = any(max(pages) % page for page in pages), sum(pages), sum(queries.values()), sum(choice)
        options.append((cost, queries, kv))
    _, queries, kv = min(options, key=lambda option: option[0])
    return queries, kv


def _query_heads(count: int, kinds: Collection[Heads], kv: dict[int, int], size: int) -> int:
    """Return the fewest heads that leave a place for each of `count`, in every kind of layer that has so many."""
    pairs = [(kind.kv, kv[kind.kv]) for kind in kinds if kind.queries == count]
    needed = max(new * -(-(count // old) // (new // old)) for old, new in pairs)
    return round_up(needed, math.lcm(size, *(new for _, new in pairs)))


def linear_heads(keys: int, values: int, size: int) -> tuple[int, int]:
    """Return linear attention's padded key and value heads. A key head keeps its value heads."""
    padded = round_up(keys, size)
    return padded, values * padded // keys


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
