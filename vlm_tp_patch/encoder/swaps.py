"""Changes to a model that last for one call. They go straight into its dicts: a call may make hundreds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Swap = tuple[dict[str, Any], str, Any]  # a module's `vars` or `_parameters`, a key, and its value for now
_MISSING = object()


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    before = [(table, key, table.get(key, _MISSING)) for table, key, _ in swaps]
    for table, key, value in swaps:
        table[key] = value
    try:
        yield
    finally:
        for table, key, value in before:
            if value is _MISSING:
                table.pop(key, None)
            else:
                table[key] = value
