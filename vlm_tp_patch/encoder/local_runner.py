"""One rank's part of a call: replayed from CUDA graphs where it has them, and checked against changes to the model."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..distributed.group import Group
from ..distributed.sync import Outdated, Unsupported
from ..telemetry.events import TowerEvents
from . import attend
from .call import Call
from .cuda_graph.tower_graphs import TowerGraphs
from .options import Options
from .validate import user_hooks
from .validate.guard import ModuleGuard


class Hooked(Unsupported):
    """For as long as the hooks stay."""


class LocalRunner:
    def __init__(self, model: nn.Module, journal: TowerEvents, options: Options, graphed_divided: int) -> None:
        self.kernel = options.kernel
        self.watch = ModuleGuard(model)
        self.graphs = TowerGraphs(self.watch, journal, options.graphed_items)
        self.divided_graphs = TowerGraphs(self.watch, journal, graphed_divided)
        self._has_changed = False  # since its trials, on this rank; the others learn it in the next split call

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model may change before its watch has noted anything."""
        vars(self).update(state, _has_changed=True)

    def prepare(self, call: Call, divided: Call | None, memory_is_counted: bool) -> None:
        """Before each call, on an idle rank too. `divided` is the same call by tokens, if that may come."""
        if self.watch.is_blank:
            self.watch.note()
        self.graphs.prepare(call, memory_is_counted)
        if divided is not None:
            self.divided_graphs.prepare(divided, memory_is_counted)

    def forget_trials(self) -> None:
        self._has_changed = False
        self.divided_graphs.drop()  # they follow a trial's recipe

    def whole(self, call: Call) -> Any:
        """Looking for changes takes as long as a block, so a graph's first step is under way meanwhile."""
        finish = self.graphs.start(call)
        return self.eagerly(call) if self._notices_change() or finish is None else finish()

    def share(self, group: Group, call: Call) -> Any:
        """The same for some of a call's items. Raises Unsupported if no trial covers the model as it is now."""
        finish = self.graphs.start(call)
        self._check_trials()
        hooks = self.watch.foreign_hooks()
        with user_hooks.without_collectives(hooks, group), user_hooks.read_only(hooks, call.pixels.device):
            return self.eagerly(call) if finish is None else finish()

    def divided(self, call: Call) -> Any:
        """Likewise for some of its tokens. The first graph is too short to hide the look for changes."""
        if self.watch.foreign_hooks():
            raise Hooked("it has forward hooks, which would see only a part of the tokens")
        finish = self.divided_graphs.start(call)
        output = None if finish is None else finish()
        self._check_trials()
        return self.eagerly(call) if finish is None else output

    def eagerly(self, call: Call) -> Any:
        try:
            with attend.one_call(self.kernel):
                return call.run()
        finally:
            if self.watch.has_changed():  # what the tower sets itself, such as a cache, its trial has seen too
                self.watch.note()

    def _notices_change(self) -> bool:
        if not self.watch.has_changed():
            return False
        self._has_changed = True
        self.graphs.drop()
        self.divided_graphs.drop()
        self.watch.note()
        return True

    def _check_trials(self) -> None:
        if self._notices_change() or self._has_changed:
            raise Outdated("the model has changed since its trial")
