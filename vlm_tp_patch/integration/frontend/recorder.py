"""Records one model's processor, once for each size, and gives its outputs with the pixels left for the GPU."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from ...context import scoped
from ...encoder import pytree
from ...preprocess.graph import Unrecordable
from ...preprocess.recording.plan import DeferCanvases, Plan, detach_item
from ...preprocess.recording.tensor import Deferred, Pixels
from ...telemetry.records import summary_of
from . import stand_ins
from .stand_ins import Described
from .thread_count import count

PLAN_BYTES, MIN_PLAN_BYTES = 64 << 20, 16 << 10
MIN_PIXELS = 1 << 20  # an item; with fewer, recording may take longer than computing, so it waits for a second time
SEEN_ONCE = "its size has come for the first time"
RECORDER = "_vlm_tp_recorder"

# Set while a request is prepared whose tensors go to the engine, and not back to a client or into a profiling run.
active: ContextVar[Recorder | None] = ContextVar("the recorder of this request", default=None)
without_text: ContextVar[bool] = ContextVar("the processor is called without its dummy text", default=False)


def recorder_of(renderer: Any) -> Recorder | None:
    return vars(renderer).get(RECORDER)


class Recorder:
    """`kinds` are those of `stand_ins` that may be recorded, and whether each needs the dummy text."""

    def __init__(self, processor: Any, room: int, kinds: Mapping[str, bool], is_a_check: bool = False) -> None:
        from cachetools import LRUCache  # which older releases of vLLM don't bring

        self.processor, self.room, self.kinds, self.is_a_check = processor, room, kinds, is_a_check
        self.has_recorded, self.why_not = False, ""  # the last is why a request was left to stock's code
        self._plans: LRUCache[str, Plan | str] = LRUCache(PLAN_BYTES, _size)
        self._lock = threading.Lock()

    def outputs(self, stock: Callable[[Any, Any], Any], mm_items: Any, options: Mapping[str, Any]) -> Any:
        """Return what `stock(mm_items, options)` would, with deferred tensors. None leaves the call to stock."""
        described = stand_ins.describe(mm_items, options)
        is_known = described and all(item.kind in self.kinds for item in described.items)
        plan = self._plan(stock, mm_items, described) if described and is_known else "it takes other items"
        if not described or isinstance(plan, str):
            self.why_not = str(plan)
            return None
        self.has_recorded = True
        return plan.outputs(described.sources, count.threads())

    def _plan(self, stock: Callable[[Any, Any], Any], mm_items: Any, described: Described) -> Plan | str:
        """Return the plan for items like these, or why there is none."""
        try:
            key = described.key()
        except TypeError as error:
            return str(error)
        with self._lock:
            plan = self._plans.get(key)
        is_small = sum(math.prod(item.shape) for item in described.items) < 3 * MIN_PIXELS * len(described.items)
        if plan is None and is_small and not self.is_a_check:
            plan = SEEN_ONCE
        elif plan in (None, SEEN_ONCE):
            plan = self._record(stock, mm_items, described)
        else:
            return plan
        with self._lock:
            self._plans[key] = plan
        return plan

    def _record(self, stock: Callable[[Any, Any], Any], mm_items: Any, described: Described) -> Plan | str:
        """An error is a reason too: stock's code then raises it for the real items."""
        own, pixels = Described(copy.deepcopy(described.items), [], copy.deepcopy(described.options)), Pixels(object())
        try:
            with scoped(without_text, not any(self.kinds[item.kind] for item in own.items)), DeferCanvases(pixels):
                outputs = stock(stand_ins.replace(mm_items, own.items, pixels), own.options)
            if own.key() != described.key():
                return "it changes its options or a video's metadata"
            items: list[Deferred] = []
            for name, config in self.processor._get_mm_fields_config(outputs, own.options).items():
                for element in config.build_elems(name, outputs[name]) if outputs.get(name) is not None else ():
                    items += [x for x in pytree.leaves(element.data) if isinstance(x, Deferred)]
            return Plan(outputs, items, self.room)
        except Unrecordable as reason:
            return str(reason)
        except Exception as error:
            return f"it raised {summary_of(error)[:200]}"

    def detach(self, items_by_modality: Mapping[str, Any]) -> None:
        """Give each item its own pixels and work, in place. What no GPU will get is computed now."""
        for element in (each for items in items_by_modality.values() for item in items for each in item.values()):
            is_replayed = not element.field.keep_on_cpu and "Shared" not in type(element.field).__name__
            element.data = pytree.map_tensors(partial(_detached, self.room if is_replayed else 0), element.data)


def _detached(room: int, x: torch.Tensor) -> torch.Tensor:
    return detach_item(x, room) if isinstance(x, Deferred) else x


def _size(plan: Plan | str) -> int:
    return min(PLAN_BYTES, MIN_PLAN_BYTES + getattr(plan, "nbytes", 0))
