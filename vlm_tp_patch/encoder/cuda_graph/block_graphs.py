"""When a stack of blocks replays its graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported, cause
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS
from ..overrides import Override
from ..validate.guard import ModuleGuard
from ..validate.user_hooks import all_hook_tables, foreign_hooks
from .block_capture import Capture
from .block_signature import Form
from .common import AddressGuard
from .piecewise import Gaps, Replay

GRAPH_BYTES = 2**17  # what the driver keeps for one, outside torch's count
HOOKED = "it has hooks, which a replay would not call"
_is_paused: ContextVar[bool] = ContextVar("paused", default=False)


@contextmanager
def paused() -> Iterator[None]:
    """For a call in which the blocks are not as they were captured."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


class BlockGraphs:
    """`find_gaps` is asked inside a block's call, where the host's groups are as the tower has set them."""

    def __init__(
        self,
        name: str,
        blocks: nn.ModuleList,
        journal: TowerEvents,
        find_gaps: Callable[[], Gaps],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.name, self.blocks, self.journal, self.find_gaps = name, blocks, journal, find_gaps
        self._on_error = on_error
        self.replays: dict[nn.Module, dict[int, Replay]] = {}
        self._is_observing = True  # until `capture`
        self._candidates: dict[nn.Module, list[Form]] = {}
        self._gaps: Gaps | None = None
        self._sizes: set[int] = set()
        self._forms: dict[nn.Module, Form] = {}
        self._watches: dict[nn.Module, ModuleGuard] = {}  # by block, so that the GPU works while the next is checked
        self._reads = AddressGuard([])
        self._is_call_checked = self._call_allows_graphs = False  # for the tower's current call
        self._forwards = {block: partial(self._forward, block) for block in blocks}

    def swaps(self) -> list[Override]:
        """For one call of the tower."""
        self._is_call_checked = False
        blocks = self._forwards if self._is_observing else self.replays
        return [Override(block, "forward", self._forwards[block]) for block in blocks if "forward" not in vars(block)]

    def capture(self, spare: int) -> int:
        """Inside the swaps, once the tower has run. Returns the bytes that its graphs hold, at most `spare`."""
        candidates, self._candidates, self._is_observing = self._candidates, {}, False
        if not candidates:
            return 0
        if spare <= 0 or foreign_hooks(all_hook_tables(self.blocks)):
            self._drop("the KV cache can spare 0 bytes" if spare <= 0 else HOOKED)
            return 0
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        try:
            self._capture(candidates)
            torch.cuda.empty_cache()
            graphs = sum(len(replay.graphs) for own in self.replays.values() for replay in own.values())
            held = max(0, torch.cuda.memory_reserved() - before) + GRAPH_BYTES * graphs
            if held <= spare or not graphs:
                return held
            reason = f"they would take {held / 1e6:.0f} MB, and the KV cache can spare {spare / 1e6:.0f}"
        except Unsupported as refusal:
            reason = str(refusal)
        self._drop(reason)
        return 0

    def _capture(self, candidates: dict[nn.Module, list[Form]]) -> None:
        reason = "" if all(candidates.values()) else "a block's first argument is not its tokens"
        for first in next(iter(candidates.values())):
            forms = {block: s for block, found in candidates.items() for s in found if s.is_packed == first.is_packed}
            if len(forms) < len(candidates):
                continue
            assert self._gaps
            try:
                capture = Capture(forms, self._gaps, next(self.blocks.parameters()).device)
                self.replays, self._forms = capture.run(), capture.forms
            except Exception as error:
                reason = str(error) if isinstance(error, Unsupported) else f"their trial raised {cause(error)}"
                continue
            reads = [*capture.reads.alive.values(), *self.blocks.parameters(), *self.blocks.buffers()]
            self._reads = AddressGuard(reads)
            if first.sizes:
                return
        if reason:
            raise Unsupported(reason.partition("\n")[0])

    @property
    def sizes(self) -> set[int]:
        return {size for own in self.replays.values() for size in own}

    def keep(self, sizes: set[int]) -> None:
        """Those that all ranks have. A graph rounds otherwise than eager code, and the ranks' features must agree."""
        self._sizes = sizes

    def note(self) -> None:
        """Inside the swaps that later calls get."""
        self._watches = {block: ModuleGuard(block) for block in self.replays}
        for watch in self._watches.values():
            watch.note()

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            replay = self._replay_for(block, (*args, *kwargs.values()), tuple(kwargs))
        except Exception as error:  # the eager block sends the same, so the peers need not know
            replay = None
            self._on_error(error)
        return replay() if replay else type(block).forward(block, *args, **kwargs)

    def _replay_for(self, block: nn.Module, values: tuple[Any, ...], keys: tuple[str, ...]) -> Callable[[], Any] | None:
        if self._is_observing:
            if block not in self._candidates and not torch.is_autocast_enabled():
                self._candidates[block], self._gaps = Form.candidates(values, keys), self.find_gaps()
        elif block in self.replays and not _is_paused.get():
            form = self._forms[block]
            count = form.rows_in(values)
            size = form.size_for(count)
            if size in self._sizes and form.fits(values, keys, count) and self._graphs_hold(self._watches[block]):
                return partial(self.replays[block][size], values, count)
        return None

    def _graphs_hold(self, watch: ModuleGuard) -> bool:
        if watch.foreign_hooks():
            self.journal.fell_back(f"{self.name} {NO_GRAPHS}", HOOKED)
            return False
        if watch.has_changed() or (not self._is_call_checked and self._reads.has_moved()):
            self._drop("it has changed since they were captured")
            return False
        if not self._is_call_checked:
            is_other = torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing()
            self._call_allows_graphs = torch.is_inference_mode_enabled() and not is_other
            self._is_call_checked = True
        return self._call_allows_graphs

    def _drop(self, reason: str) -> None:
        torch.cuda.synchronize()
        self.replays, self._reads, self._watches = {}, AddressGuard([]), {}
        torch.cuda.empty_cache()
        self.journal.fell_back(f"{self.name} {NO_GRAPHS}", reason)
