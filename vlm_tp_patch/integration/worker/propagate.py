"""Reaches the processes that vLLM starts.

Forked ones inherit the patches. Every other worker, spawned or on another machine, is sent vLLM's
ParallelConfig, whose pickle now switches the shim on. The rest (API servers, model inspection)
inherit VLM_TP_PATCH=1, which our vLLM plugin reads.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from ... import settings
from ...encoder.inspect.plans import PLANS, Plan
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ...telemetry import counter_file

ENGINE_MODULES = ("vllm.engine.llm_engine", "vllm.v1.engine.llm_engine", "vllm.v1.engine.async_llm")


def apply(module: ModuleType, edits: Edits) -> None:
    def reduce(original: Callable[..., Any], config: Any, protocol: int) -> Any:
        stock = original(config, protocol)
        with edits.fall_back_on_error():
            create, args, *rest = stock
            return (arrive, (settings.for_workers() | counter_file.for_workers(), dict(PLANS), create, args), *rest)
        return stock

    edits.wrap(need(module, "ParallelConfig"), "__reduce_ex__", reduce)
    edits.set_item(os.environ, settings.SWITCH, "1")
    for model in _running_models():
        text = f"{model} was built before vlm_tp_patch was switched on and stays unpatched: import it first"
        registry.note("processes", text, warn=True)


def arrive(variables: dict[str, str], plans: dict[str, Plan], create: Any, args: Any) -> Any:
    """Unpickles a ParallelConfig. A variable that is set here stands, and rank-check reports the difference."""
    missing = {name: value for name, value in variables.items() if not settings.is_set(name)}
    PLANS.update(plans)
    if missing:
        os.environ.update(missing)
        registry.install()
    return create(*args)


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _with_subclasses(cls.__subclasses__())


def _running_models() -> list[str]:
    engines = tuple(
        getattr(sys.modules[name], kind)
        for name in ENGINE_MODULES
        for kind in ("LLMEngine", "AsyncLLM")
        if hasattr(sys.modules.get(name), kind)
    )
    if not engines:
        return []
    frozen = gc.get_freeze_count()  # vLLM freezes the heap after start-up, which hides it from this search
    gc.unfreeze()
    found = [engine for engine in gc.get_referrers(*_with_subclasses(engines)) if issubclass(type(engine), engines)]
    if frozen:
        gc.freeze()
    return [engine.model_config.model for engine in found if hasattr(engine, "model_config")]
