"""Puts the shim's counts on vLLM's /metrics.

Only an API server exports metrics. Whenever it logs its statistics, it asks each engine, which asks its workers.
Each count is handed over once, so several API servers add up to the whole.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ... import __version__
from ...encoder import stopwatch
from ...hooks.edits import Edits, need
from ...hooks.patch import APPLIED, NotNeeded
from ...hooks.registry import registry
from ...observe.log import log
from ...observe.tally import METRICS, Count, tally

PREFIX, QUESTION = "vlm_tp_patch_", "vlm_tp_patch_counts"


def export(module: ModuleType, edits: Edits) -> None:
    front_end = need(module, "AsyncLLM")
    if not hasattr(front_end, "collective_rpc"):
        raise NotNeeded("this vLLM's API server can't ask its workers")
    asking: WeakKeyDictionary[Any, asyncio.Task[bool]] = WeakKeyDictionary()

    def do_log_stats(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
        _add(tally.take())
        last = asking.get(llm)
        if last is None or (last.done() and not last.cancelled() and last.result()):
            asking[llm] = asyncio.ensure_future(_ask_engines(llm.engine_core))  # vLLM's own log does not wait for it
        return original(llm, *args, **kwargs)

    edits.after(front_end, "__init__", lambda llm: _add(tally.take()) if llm.log_stats else None)
    edits.wrap(front_end, "do_log_stats", do_log_stats)


async def _ask_engines(client: Any) -> bool:
    """Whether it is worth asking again. `collective_rpc` would drop the answers of all engines but the first."""
    try:
        for engine in list(getattr(client, "core_engines", None) or [client.core_engine]):
            _add(await client._call_utility_async(QUESTION, engine=engine))
    except Exception as error:
        log().info("the metrics no longer count the workers' calls, because asking an engine raised %r", error)
        return False
    return True


def _add(counts: Iterable[Count]) -> None:
    counters = _counters()
    for name, labels, amount in counts:
        (counters[name].labels(*labels) if labels else counters[name]).inc(amount)


@functools.cache
def _counters() -> dict[str, Any]:
    """Not made sooner: with several API servers, vLLM first has to tell prometheus_client where to share them."""
    from prometheus_client import Counter, Gauge

    facts = {name.removeprefix("VLM_TP_PATCH").strip("_").lower(): v for name, v in registry.settings.facts().items()}
    facts = {"version": __version__, **{name: value for name, value in facts.items() if name}}
    Gauge(f"{PREFIX}info", "The version and the settings", list(facts), multiprocess_mode="max").labels(**facts).set(1)
    return {name: Counter(PREFIX + name, text, labels) for name, (labels, text) in METRICS.items()}


def answer(module: ModuleType, edits: Edits) -> None:
    def counts(engine: Any) -> list[Count]:
        """Asking the workers holds up the engine's next step, so it is done only once unless they have split towers."""
        own = tally.take()
        if not vars(engine).get("_vlm_tp_asks", registry.state("processes") == APPLIED):
            return own
        engine._vlm_tp_asks, first_ranks = engine.model_executor.collective_rpc(_workers_counts)[0]
        return own + first_ranks

    edits.set(need(module, "EngineCore"), QUESTION, counts)


def _workers_counts(_: Any) -> tuple[bool, list[Count]]:
    stopwatch.settle()
    return tally.has_towers, tally.take()
