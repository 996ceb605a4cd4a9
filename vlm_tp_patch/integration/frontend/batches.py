"""The patch `concurrent-preprocessing-offline`: `LLM` works on the next prompts' images while it adds one.

vLLM renders a batch in a generator, one prompt at a time. Here that generator yields jobs in place of results. A job
runs on a pool as far as the cache, and there waits until the prompt before it has been added to the engine.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...context import scoped
from ...patching.edits import Edits, need
from ...patching.patch import APPLIED, Absent
from ...patching.registry import registry
from ..compat import processing
from .concurrency import concurrency_of, turn
from .thread_count import count

_batch: ContextVar[Batch | None] = ContextVar("the batch that this thread adds", default=None)


class Batch:
    def __init__(self, new_pool: Callable[[], ThreadPoolExecutor]) -> None:
        self._pool, self._jobs = new_pool(), deque[tuple[Future[None], Future[Any]]]()

    def job(self, render: Callable[[], Any]) -> Callable[[], Any]:
        """Start `render`, and return a function that gives it its turn and returns its result."""
        own_turn: Future[None] = Future()

        def run() -> Any:
            with scoped(turn, own_turn):
                return render()

        self._jobs.append((own_turn, self._pool.submit(run)))
        return self._next_result

    def _next_result(self) -> Any:
        self._jobs[0][0].set_result(None)
        return self._jobs.popleft()[1].result()

    def close(self) -> None:
        """After an error, the later prompts end without having touched the cache."""
        while self._jobs:
            self._jobs.pop()[0].cancel()
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch.get_num_threads())  # vLLM has left the pool's count as the default for new threads


def _results(jobs: Iterable[Callable[[], Any]], ahead: int) -> Iterator[Any]:
    started: deque[Callable[[], Any]] = deque()
    for job in jobs:
        started.append(job)
        if len(started) >= ahead:
            yield started.popleft()()
    while started:
        yield started.popleft()()


def _has_media(prompt: Any) -> bool:
    """`prompt` is one of `LLM.generate`, or a conversation."""
    if isinstance(prompt, Mapping):
        return bool(prompt.get("multi_modal_data"))
    messages = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping) else ()
    contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, Mapping)]
    return any("text" not in part for part in parts)


def apply(module: ModuleType, edits: Edits) -> None:
    llm_class = need(module, "LLM")
    if not hasattr(llm_class, "_add_chat_requests"):
        raise Absent("this vLLM's LLM renders its prompts in another way")
    processing.require_items_alone()

    def add_batch(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
        batch: Batch | None = None
        with edits.fall_back_on_error():
            prompts = args[0] if args else kwargs.get("prompts", kwargs.get("messages"))
            is_worth_it = isinstance(prompts, (list, tuple)) and len(prompts) > 1 and any(map(_has_media, prompts))
            if is_worth_it and registry.state("concurrent-preprocessing") == APPLIED:
                batch = Batch(state.new_pool) if (state := concurrency_of(llm.renderer)) else None
        try:
            with scoped(_batch, batch):
                return original(llm, *args, **kwargs)
        finally:
            if batch:
                batch.close()

    def render_one(original: Callable[..., Any], llm: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        render, batch = partial(original, llm, prompt, *args, **kwargs), _batch.get()
        return render() if batch is None else batch.job(render) if _has_media(prompt) else render

    def add_requests(original: Callable[..., Any], llm: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        return original(llm, _results(prompts, count.threads().count) if _batch.get() else prompts, *args, **kwargs)

    # These must not pass their calls through in the middle of a batch.
    for name in "_preprocess_cmpl_one", "_preprocess_chat_one":
        registry.lasting.wrap(llm_class, name, render_one)
    registry.lasting.wrap(llm_class, "_render_and_add_requests", add_requests)
    for name in "_add_completion_requests", "_add_chat_requests":
        edits.wrap(llm_class, name, add_batch)
