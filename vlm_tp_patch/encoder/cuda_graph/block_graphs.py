"""Decides when the blocks of one list replay their CUDA graphs, and when the graphs are dropped."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from ...context import scoped
from ...distributed.sync import Unsupported, cause
from ...telemetry import shortcuts
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS
from ..overrides import Override
from ..validate.guard import ModuleGuard
from ..validate.user_hooks import all_hook_tables, foreign_hooks
from .block_capture import BlockCapture
from .block_signature import BlockSignature
from .common import AddressGuard
from .piecewise import GraphBreaks, PiecewiseGraph

GRAPH_BYTES = 2**17  # what the driver keeps for one, outside torch's count
MIN_BUDGET = 2**28  # CUDA's libraries keep up to about this much of an attempt, even if its graphs are dropped
HOOKED = "it has hooks, which a replay would not call"
_is_paused: ContextVar[bool] = ContextVar("paused", default=False)


def paused() -> AbstractContextManager[None]:
    """Run the blocks eagerly, for a call in which they are not as they were captured."""
    return scoped(_is_paused, True)


class BlockGraphs:
    """The graphs of one list of blocks. Every call of the tower runs inside its `overrides()`.

    At first the blocks run eagerly, and their signatures are observed. The owner then calls `capture`, `keep` and
    `snapshot`, once. From then on a block replays if its call matches, until a change drops all graphs for good.
    """

    def __init__(
        self,
        name: str,
        blocks: nn.ModuleList,
        events: TowerEvents,
        find_breaks: Callable[[], GraphBreaks],  # called inside a block, where vLLM's groups are as the tower set them
        on_error: Callable[[Exception], None],
    ) -> None:
        self.name, self.blocks, self.events = name, blocks, events
        self._find_breaks, self._on_error = find_breaks, on_error
        self._forwards = {block: partial(self._forward, block) for block in blocks}
        self._is_observing = True  # until `capture`
        self._candidates: dict[nn.Module, list[BlockSignature]] = {}  # from each block's first call
        self._breaks: GraphBreaks | None = None
        self.graphs: dict[nn.Module, dict[int, PiecewiseGraph]] = {}  # by size
        self._signatures: dict[nn.Module, BlockSignature] = {}
        self._agreed_sizes: set[int] = set()
        self._guards: dict[nn.Module, ModuleGuard] = {}  # by block, so that the GPU works while the next is checked
        self._reads = AddressGuard([])
        self._is_call_checked = self._call_allows_graphs = False  # for the tower's current call

    def overrides(self) -> list[Override]:
        """Begin a call of the tower, and return the blocks' forwards for it."""
        self._is_call_checked = False
        return [Override(block, "forward", forward) for block, forward in self._forwards.items()]

    def observe_like(self, other: BlockGraphs, breaks: GraphBreaks) -> None:
        """Take the signatures that `other` has observed for the same blocks, which now have other weights."""
        self._candidates, self._breaks = dict(other._candidates), breaks

    def capture(self, budget: int) -> int:
        """Capture the observed blocks, inside the overrides. Return the bytes that it takes, at most `budget`."""
        candidates, self._candidates, self._is_observing = self._candidates, {}, False
        if not candidates:
            return 0
        if budget < MIN_BUDGET or foreign_hooks(all_hook_tables(self.blocks)):
            self.drop(f"the KV cache can spare {budget / 1e6:.0f} MB" if budget < MIN_BUDGET else HOOKED)
            return 0
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        try:
            self._capture_first_valid(candidates)
            torch.cuda.empty_cache()
            pieces = sum(len(graph.pieces) for by_size in self.graphs.values() for graph in by_size.values())
            held = max(0, torch.cuda.memory_reserved() - before) + GRAPH_BYTES * pieces
            if held <= budget or not pieces:
                return held
            reason = f"they would take {held / 1e6:.0f} MB, and the KV cache can spare {budget / 1e6:.0f}"
        except Unsupported as refusal:
            reason = str(refusal)
        self.drop(reason)
        return 0

    def _capture_first_valid(self, candidates: dict[nn.Module, list[BlockSignature]]) -> None:
        """Try all blocks as packed and as stacked, in the first block's order, until one way passes validation."""
        reason = "" if all(candidates.values()) else "a block's first argument is not its tokens"
        for first in next(iter(candidates.values())):
            alike = {block: s for block, found in candidates.items() for s in found if s.is_packed == first.is_packed}
            if len(alike) < len(candidates):
                continue
            assert self._breaks
            try:
                capture = BlockCapture(alike, self._breaks, next(self.blocks.parameters()).device)
                self.graphs, self._signatures = capture.run(), alike
            except Exception as error:
                reason = str(error) if isinstance(error, Unsupported) else f"their validation raised {cause(error)}"
                continue
            reads = [*capture.reads.alive.values(), *self.blocks.parameters(), *self.blocks.buffers()]
            self._reads = AddressGuard(reads)
            if first.sizes:  # it has none if one stacked image is already too large
                return
        if reason:
            raise Unsupported(reason.partition("\n")[0])

    @property
    def sizes(self) -> set[int]:
        return {size for by_size in self.graphs.values() for size in by_size}

    def keep(self, sizes: set[int]) -> None:
        """Replay only `sizes`, which all ranks have: a graph rounds unlike eager code, and their outputs must agree."""
        self._agreed_sizes = sizes

    def snapshot(self) -> None:
        """Remember the blocks' state, to notice changes. Call it inside the overrides that later calls get."""
        self._guards = {block: ModuleGuard(block) for block in self.graphs}
        for guard in self._guards.values():
            guard.snapshot()

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values, keywords, replay = (*args, *kwargs.values()), tuple(kwargs), None
        try:
            if self._is_observing:
                self._observe(block, values, keywords)
            elif block in self.graphs and not _is_paused.get():
                replay = self._find_replay(block, values, keywords)
        except Exception as error:  # the eager block sends the same, so the peers need not know
            self._on_error(error)
        return replay() if replay else type(block).forward(block, *args, **kwargs)

    def _observe(self, block: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]) -> None:
        if block not in self._candidates and not torch.is_autocast_enabled():
            self._candidates[block], self._breaks = BlockSignature.candidates(values, keywords), self._find_breaks()

    def _find_replay(self, block: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]) -> partial[Any] | None:
        signature = self._signatures[block]
        rows = signature.rows_in(values)
        size = signature.size_for(rows)
        if size in self._agreed_sizes and signature.matches(values, keywords, rows) and self._may_replay(block):
            shortcuts.took(shortcuts.CUDA_GRAPHS)
            return partial(self.graphs[block][size], values, rows)
        return None

    def _may_replay(self, block: nn.Module) -> bool:
        """Check the block's hooks and attributes, and once in each call of the tower, addresses and torch's modes."""
        guard = self._guards[block]
        if guard.foreign_hooks():
            self.events.fell_back(f"{self.name} {NO_GRAPHS}", HOOKED)
            return False
        if guard.has_changed() or (not self._is_call_checked and self._reads.has_moved()):
            self.drop("it has changed since they were captured")
            return False
        if not self._is_call_checked:
            is_other_mode = torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing()
            self._call_allows_graphs = torch.is_inference_mode_enabled() and not is_other_mode
            self._is_call_checked = True
        return self._call_allows_graphs

    def drop(self, reason: str) -> None:
        """Free the graphs for good."""
        torch.cuda.synchronize()
        self.graphs, self._reads, self._guards = {}, AddressGuard([]), {}
        torch.cuda.empty_cache()
        self.events.fell_back(f"{self.name} {NO_GRAPHS}", reason)
