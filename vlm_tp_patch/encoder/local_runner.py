"""Runs this rank's part of a tower's call: from CUDA graphs where it has them, and guarded against model changes."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..distributed.group import Group
from ..distributed.sync import Retry, Unsupported
from ..telemetry.events import TowerEvents
from . import attend
from .call import Call
from .cuda_graph.tower import TowerGraphs
from .options import Options
from .validate import user_hooks
from .validate.guard import ModuleGuard

MAX_GRAPHED_SEQUENCE_PARALLEL = 3  # items


class LocalRunner:
    def __init__(self, model: nn.Module, events: TowerEvents, options: Options, world_size: int) -> None:
        self.kernel, self.in_engine = options.kernel, options.in_engine
        self.guard = ModuleGuard(model)
        most = options.graphed_items
        self.max_graphed_items = most, min(most, world_size - 1, MAX_GRAPHED_SEQUENCE_PARALLEL)
        self.graphs = TowerGraphs(self.guard, events, self.max_graphed_items[0])
        self.sequence_parallel_graphs = TowerGraphs(self.guard, events, self.max_graphed_items[1])
        self.has_changed = False  # since validation, on this rank; the peers learn it in the next split call

    def prepare(self, call: Call, is_warm_up: bool, graphs: TowerGraphs | None = None) -> None:
        """Capture CUDA graphs if they are due. An idle rank calls it too. An engine allows new ones only in warm-up."""
        if self.guard.is_blank:
            self.guard.snapshot()
        (graphs or self.graphs).prepare(call, self.in_engine and not is_warm_up)

    def agree_on_graphs(self, group: Group) -> None:
        """Replay the sizes that have won their timing on all ranks. Every rank calls it."""
        self.graphs.agree_on_sizes(group)
        self.sequence_parallel_graphs.agree_on_sizes(group)

    def forget_validation(self) -> None:
        self.has_changed = False
        self.sequence_parallel_graphs.drop()  # they follow a validation's result

    def run(self, call: Call) -> Any:
        """Run the full call. The first graph is replayed before the guard is checked, so that the two overlap."""
        finish = self.graphs.start(call)
        return self.run_eagerly(call) if self._detect_change() or finish is None else finish()

    def run_shard(self, group: Group, call: Call) -> Any:
        """Run a call on some of the items. Raises Unsupported if validation no longer covers the model or its hooks."""
        finish = self.graphs.start(call)
        self._check_validated()
        hooks = self.guard.foreign_hooks()
        with user_hooks.without_collectives(hooks, group), user_hooks.read_only(hooks, call.pixels.device):
            return self.run_eagerly(call) if finish is None else finish()

    def run_sequence_parallel(self, call: Call) -> Any:
        """Run a call on some of the tokens. Its first graph is too short to hide the guard, so all of them go first."""
        if self.guard.foreign_hooks():
            raise Unsupported("it has forward hooks, which would see only a part of the tokens", Retry.NEXT_CALL)
        finish = self.sequence_parallel_graphs.start(call)
        output = None if finish is None else finish()
        self._check_validated()
        return self.run_eagerly(call) if finish is None else output

    def run_eagerly(self, call: Call) -> Any:
        try:
            with attend.one_call(self.kernel):
                return call.run()
        finally:
            if self.guard.has_changed():  # what the tower sets itself, such as a cache, validation has seen too
                self.guard.snapshot()

    def _detect_change(self) -> bool:
        if not self.guard.has_changed():
            return False
        self.has_changed = True
        self.graphs.drop()
        self.sequence_parallel_graphs.drop()
        self.guard.snapshot()
        return True

    def _check_validated(self) -> None:
        if self._detect_change() or self.has_changed:
            raise Unsupported("the model has changed since it was validated", Retry.REVALIDATE)
