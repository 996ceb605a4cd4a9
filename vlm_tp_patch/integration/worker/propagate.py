"""Reaches the processes that vLLM starts.

Forked ones inherit the patches. Every other worker, spawned or on another machine, is sent vLLM's
ParallelConfig, whose pickle now switches the shim on. The rest (API servers, model inspection)
inherit VLM_TP_PATCH=1, which our vLLM plugin reads.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ... import settings
from ...encoder.inspect.plans import PLANS, Plan
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ...telemetry import counter_file

ENGINE_PROCESSES = ("EngineCore", "VllmWorker")  # prefixes of the names that vLLM gives its child processes


def apply(module: ModuleType, edits: Edits) -> None:
    def reduce(original: Callable[..., Any], config: Any, protocol: int) -> Any:
        stock = original(config, protocol)
        with edits.fall_back_on_error():
            create, args, *rest = stock
            return (arrive, (settings.for_workers() | counter_file.for_workers(), dict(PLANS), create, args), *rest)
        return stock

    edits.wrap(need(module, "ParallelConfig"), "__reduce_ex__", reduce)
    if not settings.is_asked_for():  # setproctitle stops working once the first variable has been written again
        edits.set_item(os.environ, settings.SWITCH, "1")
    if any(child.name.startswith(ENGINE_PROCESSES) for child in multiprocessing.active_children()):
        text = "an engine was started before vlm_tp_patch was switched on and stays unpatched: import it first"
        registry.note("processes", text, warn=True)


def arrive(variables: dict[str, str], plans: dict[str, Plan], create: Any, args: Any) -> Any:
    """Unpickle a ParallelConfig and switch the shim on. A variable that is set here stays; rank-check compares it."""
    missing = {name: value for name, value in variables.items() if not settings.is_set(name)}
    PLANS.update(plans)
    if missing:
        os.environ.update(missing)
        registry.install()
    return create(*args)
