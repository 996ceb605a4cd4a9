"""Routes the calls of a list of transformer blocks to their CUDA graphs, one for each block and size.

A graph holds the whole block, with its attention and all-reduces. What the tower does between its blocks runs eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...distributed.group import Group
from ...distributed.sync import Unsupported, all_gather_values
from ...telemetry import shortcuts
from ..overrides import Override
from .functions import Context, Function, FunctionGraphs
from .signature import Signature
from .tuning import Tuned, padded_size, reason_for, tune


class BlockGraphs:
    """Every call of the tower runs inside `overrides()`. Until `capture`, the blocks' first calls are observed.

    `current_group` is called inside a block, and returns a context that restores its TP group.
    """

    def __init__(
        self, name: str, blocks: nn.ModuleList, current_group: Callable[[], Context], may_replay: Callable[[], bool]
    ) -> None:
        self.name, self.blocks = name, blocks
        self._current_group, self._may_replay = current_group, may_replay
        self._forwards = {block: partial(self._forward, block) for block in blocks}
        self.observed: dict[nn.Module, Signature | str] = {}  # or why the block's call has none
        self.in_group: Context | None = None
        self.num_observed_calls = 0
        self._is_observing = True
        self.graphs: FunctionGraphs | None = None
        self.sizes: frozenset[int] = frozenset()  # that are replayed

    def overrides(self) -> list[Override]:
        """Begin a call of the tower, and return the blocks' forwards for it."""
        if self.graphs:
            self.graphs.forget_inputs()
        return [Override(block, "forward", forward) for block, forward in self._forwards.items()]

    def stop_observing(self) -> None:
        self._is_observing = False

    def capture(self, group: Group, budget: int, capturing: Context) -> Tuned:
        """Capture the blocks that have run. Every rank calls it."""
        signatures = {block: found for block, found in self.observed.items() if isinstance(found, Signature)}
        faults = [found for found in self.observed.values() if isinstance(found, str)]
        if len({(signature.is_packed, signature.specs[0]) for signature in signatures.values()}) > 1:
            faults.append("its blocks take different tokens")
        reports = all_gather_values(group, (len(signatures), faults))
        if reasons := [reason for _, found in reports for reason in found]:
            return Tuned(reason=reasons[0])
        if len({count for count, _ in reports}) > 1:
            return Tuned(reason="its blocks have not run on every rank")
        if not (signatures and self.in_group):
            return Tuned()
        in_group = self.in_group

        def run(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with in_group():
                return type(block).forward(block, *args, **kwargs)

        functions: dict[Any, Function] = {block: Function(partial(run, block), s) for block, s in signatures.items()}
        sizes, device = next(iter(signatures.values())).block_sizes, next(self.blocks.parameters()).device
        graphs = FunctionGraphs(self.blocks, functions, sizes, device, capturing)
        tuned = tune(graphs, group, budget)
        self.graphs, self.sizes = graphs if tuned.sizes else None, tuned.sizes
        return tuned

    def drop(self) -> None:
        self.graphs, self.sizes = None, frozenset()

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values, keywords, graphs = (*args, *kwargs.values()), tuple(kwargs), self.graphs
        if self._is_observing:
            self._observe(block, values, keywords)
        elif graphs and block in graphs.functions:
            signature = graphs.functions[block].signature
            rows = signature.rows_in(values)
            size = padded_size(graphs.sizes, rows)
            if size in self.sizes and signature.matches(values, keywords, rows, size) and self._may_replay():
                shortcuts.took(shortcuts.CUDA_GRAPHS)
                return graphs.start(block, values, rows, size)()
        return type(block).forward(block, *args, **kwargs)

    def _observe(self, block: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]) -> None:
        self.num_observed_calls += 1
        if block in self.observed:
            return
        try:
            if torch.is_autocast_enabled():
                raise Unsupported("it runs under autocast")
            self.observed[block], self.in_group = Signature.of_block(values, keywords), self._current_group()
        except Exception as error:
            self.observed[block] = reason_for(error)
