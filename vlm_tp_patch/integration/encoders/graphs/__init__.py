"""The CUDA graphs of an encoder that `fast-kernels` serves: vLLM's of the whole encoder, or else ours of each block.

They hold the encoder's all-reduces, on padded tensors, so all ranks have to replay alike. Whether graphs are stale
is known to each rank alone. So a call that all ranks make goes by what they last agreed. While the GPU works, they
check and agree again, and if a rank's graphs were stale, all repeat the call eagerly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ....context import scoped
from ....distributed.group import Group
from ....distributed.sync import all_gather_values, is_on_local_shard
from ....encoder.cuda_graph.blocks import BlockGraphs
from ....encoder.cuda_graph.functions import Context
from ....encoder.cuda_graph.pause import is_paused, paused
from ....encoder.cuda_graph.staleness import StalenessCheck
from ....encoder.overrides import Override
from ....telemetry.events import TowerEvents
from ....telemetry.records import NO_GRAPHS
from ...compat import collectives
from .whole_encoder import Inputs, WholeEncoderGraphs

HOOKED, CHANGED = "it has hooks, which a replay would not call", "it has changed since they were captured"
# The graphs whose `encode` is under way, and whether that call is on a local shard.
_checked_afterwards: ContextVar[tuple[EncoderGraphs, bool] | None] = ContextVar("the encoder's call", default=None)


class EncoderGraphs:
    """`capture.py` fills it, once. Hooks pause the graphs, and any other change drops them for good."""

    def __init__(self, events: TowerEvents) -> None:
        self.events = events
        self.blocks: list[BlockGraphs] = []
        self.whole: WholeEncoderGraphs | None = None
        self.are_in_use = False  # the same on all ranks, for calls that all of them make
        self._group, self._runs_alone = Group(), False
        self._staleness: StalenessCheck | None = None
        self._dropped = ""  # why this rank has freed its graphs
        self._agreed_obstacle = ""
        self._verdicts: dict[bool, bool] = {}  # whether the current call may replay: on a local shard, and outside one

    def add_blocks(self, name: str, blocks: nn.ModuleList) -> None:
        if not any(name.startswith(f"{outer.name}.") for outer in self.blocks):
            self.blocks.append(BlockGraphs(name, blocks, collectives.current_group, self._may_replay))

    def begin_call(self) -> list[Override]:
        """Return the blocks' forwards for one call of the encoder."""
        if self not in (_checked_afterwards.get() or ()):
            self._verdicts.clear()
        return [override for graphs in self.blocks for override in graphs.overrides()]

    def put_in_use(self, group: Group, runs_alone: bool) -> None:
        """Note the encoder's state, inside the overrides that later calls get. `runs_alone`: it has no collectives."""
        roots: Sequence[nn.Module] = [each.blocks for each in self.blocks if each.graphs]
        reads = [each.graphs.reads for each in self.blocks if each.graphs]
        if whole := self.whole:
            self._staleness = StalenessCheck(whole.parts, [*reads, whole.reads], whole.manager.model, whole.attributes)
        elif roots:
            self._staleness = StalenessCheck(roots, reads)
        if self._staleness:
            self._group, self._runs_alone, self.are_in_use = group, runs_alone, True

    def encode(self, eager: Callable[[], Any], inputs: Inputs, in_force: Context) -> Any:
        """Return the output of `eager`, the model's encoder on `inputs`, whose blocks replay by themselves.

        `in_force` applies the overrides that were captured. vLLM's graph does without them, so it starts sooner.
        """
        if not self.are_in_use or is_paused():
            with in_force():
                return eager()
        is_local, whole = is_on_local_shard(), self.whole
        self._verdicts.clear()
        with scoped(_checked_afterwards, (self, is_local)):
            output = whole.run(inputs) if whole and whole.serves(inputs) and self._may_replay() else None
            with in_force():
                if output is None:
                    output = eager()
                if not (self._was_stale_here() if is_local else self._was_stale_anywhere()):
                    return output
                del output
                with paused():
                    return eager()

    def drop(self, reason: str) -> None:
        """Go on without this rank's graphs. If they hold all-reduces, every rank has to."""
        if self._staleness:
            self._dropped = reason
            self.free()
            self.events.fell_back(f"it {NO_GRAPHS}", reason)

    def free(self) -> None:
        if self._staleness:
            torch.cuda.synchronize()
            if self.whole:
                self.whole.clear()
            self.whole, self._staleness = None, None
            for graphs in self.blocks:
                graphs.drop()
            torch.cuda.empty_cache()

    def _may_replay(self) -> bool:
        """Decide once for each call. Tiles that are data-parallel within a call are a local part of it."""
        is_local = is_on_local_shard()
        if is_paused():
            return False
        if is_local not in self._verdicts:
            is_other_mode = torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing()
            is_as_captured = torch.is_inference_mode_enabled() and not is_other_mode
            self._verdicts[is_local] = is_as_captured and self._seem_fresh(is_local)
        return self._verdicts[is_local]

    def _seem_fresh(self, is_local: bool) -> bool:
        is_checked_afterwards = _checked_afterwards.get() == (self, is_local)
        if not is_local and self._group.world_size > 1:
            return is_checked_afterwards and not self._agreed_obstacle
        if self._staleness is None or (is_local and not self._runs_alone):
            return False
        if self._staleness.has_hooks():  # now, so that hooks outside the graphs don't see the call twice
            self.events.fell_back(f"it {NO_GRAPHS}", HOOKED)
            return False
        return is_checked_afterwards or not self._drop_if_changed()

    def _was_stale_here(self) -> bool:
        return bool(self._verdicts.get(True)) and self._drop_if_changed()

    def _drop_if_changed(self) -> bool:
        if has_changed := self._staleness is not None and self._staleness.has_changed():
            self.drop(CHANGED)
        return has_changed

    def _was_stale_anywhere(self) -> bool:
        """Agree with the peers on whether the graphs are fresh. Return whether any rank has replayed stale ones."""
        reports = all_gather_values(self._group, (self._verdicts.get(False), self._obstacle()))
        obstacles = [obstacle for _, obstacle in reports if obstacle]
        self._agreed_obstacle = next((found for found in obstacles if found != HOOKED), HOOKED if obstacles else "")
        if not obstacles:
            return False
        self.events.fell_back(f"it {NO_GRAPHS}", self._agreed_obstacle)
        if self._agreed_obstacle != HOOKED:
            self.drop(self._agreed_obstacle)
            self.are_in_use = False
        return any(has_replayed for has_replayed, _ in reports)

    def _obstacle(self) -> str:
        if self._staleness is None:
            return self._dropped
        return HOOKED if self._staleness.has_hooks() else CHANGED if self._staleness.has_changed() else ""
