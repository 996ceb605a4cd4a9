"""Puts the shim's counts on vLLM's /metrics, and into `LLM.get_metrics()`.

Only a front end exports metrics. An API server asks each engine whenever it logs its statistics, and an engine reads
what its first worker has written. Each count is handed over once, so several API servers add up to the total.
"""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ... import __version__
from ...build_id import build_id
from ...patching.edits import Edits, need
from ...patching.patch import Absent
from ...patching.registry import registry
from ...telemetry import counter_file, events
from ...telemetry.counters import METRICS, Count, tally
from ...telemetry.log import log
from ..model_build.stages import ModelBuild, Proceed, add_stage

PREFIX, RPC_NAME = "vlm_tp_patch_", "vlm_tp_patch_counts"
READER = "workers' metrics"


def export(module: ModuleType, edits: Edits) -> None:
    """Make the API server export the counts."""
    front_end = need(module, "AsyncLLM")
    if not hasattr(front_end, "collective_rpc"):
        raise Absent("this vLLM's API server can't ask its engines")
    asking: WeakKeyDictionary[Any, asyncio.Task[bool]] = WeakKeyDictionary()

    @edits.fall_back_on_error()
    def begin(llm: Any) -> None:
        if llm.log_stats:
            _add(tally.take())

    def do_log_stats(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
        with edits.fall_back_on_error():
            _add(tally.take())
            last = asking.get(llm)
            if last is None or last.done():  # vLLM's own log does not wait for it
                is_quiet = last is not None and not last.cancelled() and not last.result()
                asking[llm] = asyncio.ensure_future(_ask_engines(llm.engine_core, is_quiet))
        return original(llm, *args, **kwargs)

    edits.after(front_end, "__init__", begin)
    edits.wrap(front_end, "do_log_stats", do_log_stats)


def export_offline(module: ModuleType, edits: Edits) -> None:
    """Make `LLM.get_metrics()` return the counts too. vLLM's own list holds only names that begin with `vllm:`."""
    engine_class = need(module, "LLMEngine")
    if not hasattr(engine_class, "get_metrics"):
        raise Absent("this vLLM's LLM has no metrics")

    def get_metrics(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = original(engine, *args, **kwargs)
        with edits.fall_back_on_error():
            client = engine.engine_core
            in_process = getattr(client, "engine_core", None)
            _add(getattr(in_process, RPC_NAME)() if in_process else client.call_utility(RPC_NAME))
            _add(tally.take())
            return [*metrics, *_snapshot()]
        return metrics

    edits.wrap(engine_class, "get_metrics", get_metrics)


def _snapshot() -> Iterator[Any]:
    """Yield our metrics as vLLM's classes, named as it names its own: counters without `_total`."""
    from vllm.v1.metrics.reader import Counter, Gauge

    for metric in _metrics().values():
        for family in metric.collect():
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    kind = Counter if family.type == "counter" else Gauge
                    yield kind(name=family.name, labels=sample.labels, value=sample.value)


async def _ask_engines(client: Any, is_quiet: bool) -> bool:
    """Add each engine's counts, and return whether all answered. Only the first failure in a row is logged."""
    try:
        for engine in list(getattr(client, "core_engines", None) or [client.core_engine]):
            _add(await client._call_utility_async(RPC_NAME, engine=engine))
    except Exception as error:
        if not is_quiet:
            log().info("the metrics lag behind, because asking an engine raised %r", error)
        return False
    return True


def _add(counts: Iterable[Count]) -> None:
    counters = _metrics()
    for name, labels, amount in counts:
        (counters[name].labels(*labels) if labels else counters[name]).inc(amount)


@functools.cache
def _metrics() -> dict[str, Any]:
    """Create the metrics on first use: with several API servers, vLLM must first set prometheus_client's folder."""
    from prometheus_client import Counter, Gauge

    facts = {name.removeprefix("VLM_TP_PATCH").strip("_").lower(): v for name, v in registry.settings.facts().items()}
    facts = {"version": __version__, "build": build_id(), **{name: value for name, value in facts.items() if name}}
    info = Gauge(f"{PREFIX}info", "The version, the build and the settings", list(facts), multiprocess_mode="max")
    info.labels(**facts).set(1)
    return {"info": info, **{name: Counter(PREFIX + name, text, labels) for name, (labels, text) in METRICS.items()}}


def answer(module: ModuleType, edits: Edits) -> None:
    """Make the engine core return its first worker's counts on request."""

    def start(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            with edits.fall_back_on_error():
                vars(engine)[READER] = stack.enter_context(counter_file.offered())
            original(engine, *args, **kwargs)

    def counts(engine: Any) -> list[Count]:
        return (vars(engine)[READER].take() if READER in vars(engine) else []) + tally.take()

    edits.wrap(need(module, "EngineCore"), "__init__", start)
    edits.set(module.EngineCore, RPC_NAME, counts)


def report(loader: ModuleType, edits: Edits) -> None:
    """Make an engine's first worker time the model's encoder, and write its counts to the counter file."""

    @edits.fall_back_on_error()
    def open_the_file() -> None:
        path = os.environ.get(counter_file.VARIABLE)
        if path and READER not in events.readers and _is_first_worker():
            try:
                writer = events.readers[READER] = counter_file.Writer(path)
            except FileNotFoundError:
                return log().info("the metrics leave out the encoder's calls: its engine is on another machine")
            writer()

    def stage(build: ModelBuild, proceed: Proceed) -> Any:
        open_the_file()
        model = proceed()
        with edits.fall_back_on_error():
            if READER in events.readers and build.config.multimodal is not None:
                _time_the_encoder(model, build.config.get("device_config.device"), edits)
        return model

    add_stage(loader, edits, stage)


def _time_the_encoder(model: Any, device: Any, edits: Edits) -> None:
    """Time the calls that no executor sees, such as all those at TP=1."""
    from ...encoder import timer  # not in a front end, which has no use for the encoder's code
    from ...encoder.overrides import Override, apply_overrides
    from ..compat import encoder_runner

    @contextmanager
    def timed() -> Iterator[None]:
        with ExitStack() as stack:
            with edits.fall_back_on_error():
                if edits.active:
                    stack.enter_context(timer.timing(device))
            yield
            with edits.fall_back_on_error():
                stack.close()

    if method := encoder_runner.model_method(model):
        stock = getattr(model, method)

        @functools.wraps(stock)
        def encode(*args: Any, **kwargs: Any) -> Any:
            with timed():
                return stock(*args, **kwargs)

        apply_overrides([Override(model, method, encode)])
        encoder_runner.enclose(edits, timed)


def _is_first_worker() -> bool:
    from vllm import distributed

    getters = (getattr(distributed, f"get_{kind}_group", None) for kind in ("tp", "pp", "pcp"))
    return not any(group().rank_in_group for group in getters if group)
