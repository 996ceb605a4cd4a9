"""The patch `concurrent-preprocessing`: a server works on several requests' images at once.

The engine mirrors the processor cache, so requests have to reach it in the order in which they touched that cache.
They do, because the cache is touched only by stock's code, on stock's thread, just before a request is sent.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from ...context import scoped
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ...preprocess.threads import is_in_a_pool, new_pool
from ...telemetry.log import log
from ..compat import processing
from ..compat.introspection import arguments
from . import look_ahead
from .look_ahead import Request
from .thread_count import count, is_switched_on

MIN_PIXELS = 1 << 18  # a smaller request goes straight to vLLM's thread, which the larger ones leave free
STATE = "_vlm_tp_concurrency"
_borrowing = threading.RLock()
_is_alone: ContextVar[bool] = ContextVar("the call renders one prompt", default=False)
turn: ContextVar[Future[None] | None] = ContextVar("done when this prompt of a batch may touch the cache", default=None)


class Concurrency:
    """One renderer's pool, and its requests that are on their way."""

    def __init__(self) -> None:
        self.pool = self.new_pool()
        self.claims: dict[str, Request] = {}
        self.waiting: dict[tuple[int, int], Request] = {}  # for vLLM's thread, by the addresses of tokens and images
        self.uuids: dict[Request, set[str]] = {}  # that each brings, until it queues for vLLM's thread

    @staticmethod
    def new_pool() -> ThreadPoolExecutor:
        return new_pool(count.threads().count, processing.torch_threads())


def concurrency_of(renderer: Any) -> Concurrency | None:
    """Return None where requests are prepared one at a time."""
    if STATE not in vars(renderer):
        vars(renderer)[STATE] = None
        if renderer.mm_processor is not None and is_switched_on() and count.threads().count > 1:
            if why_not := processing.why_foreign(renderer.mm_processor):
                log().info("requests are preprocessed one at a time, because %s", why_not)
            else:
                look_ahead.watch(renderer.mm_processor)
                _take_turns_with(renderer.tokenizer)
                vars(renderer)[STATE] = Concurrency()
    return vars(renderer)[STATE]


def _take_turns_with(tokenizer: Any) -> None:
    """vLLM pools copies of a tokenizer, and makes another whenever all are in use. Our threads borrow one at a time."""

    def in_turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _borrowing if is_in_a_pool() else nullcontext():
            return original(*args, **kwargs)

    pool_class = type(tokenizer)
    if processing.is_pooled(tokenizer) and all(edit.holder is not pool_class for edit in registry.edits()):
        for name, value in list(vars(pool_class).items()):
            if type(value) is FunctionType and name != "__reduce__":
                registry.lasting.wrap(pool_class, name, in_turn)


def apply(module: ModuleType, edits: Edits) -> None:
    processing.require_items_alone()
    renderer_class = need(module, "BaseRenderer")

    async def render(original: Callable[..., Any], renderer: Any, *args: Any, **kwargs: Any) -> Any:
        """The prompts of one call are sent together. If one were ready first, others could overtake it."""
        prompts = args[0] if args else None
        with scoped(_is_alone, isinstance(prompts, Sequence) and len(prompts) == 1):
            return await original(renderer, *args, **kwargs)

    async def process_tokens(original: Callable[..., Any], renderer: Any, prompt: Any, **kwargs: Any) -> Any:
        """A uuid that comes with no item, or with a small one, waits for the earlier requests that bring it."""
        state, mm_data = None, prompt.get("multi_modal_data")
        with edits.fall_back_on_error():
            if mm_data and _is_alone.get() and not kwargs.get("skip_mm_cache"):
                is_large, (brought, expected) = processing.pixels(mm_data) >= MIN_PIXELS, processing.uuids(prompt)
                expected |= set() if is_large else brought
                state = concurrency_of(renderer) if is_large or expected else None
        if state is None:
            return await original(renderer, prompt, **kwargs)
        request, tokens = Request(state.claims), prompt["prompt_token_ids"]
        given, key = {**prompt, "mm_uuids": prompt.get("multi_modal_uuids")}, (id(tokens), id(mm_data))
        bringers = [other.done for other, uuids in state.uuids.items() if uuids & expected]
        try:
            state.uuids[request] = brought
            for earlier in reversed(bringers):  # before it claims any item, so that none can be waiting for it
                if not earlier.done():
                    await asyncio.wrap_future(earlier)
            if is_large:
                with edits.fall_back_on_error():
                    await asyncio.wrap_future(state.pool.submit(request.run_ahead, renderer, tokens, mm_data, given))
            for earlier in request.depends_on:
                await asyncio.wrap_future(earlier)
            state.waiting[key] = request
            del state.uuids[request]
            return await original(renderer, prompt, **kwargs)
        finally:
            state.waiting.pop(key, None)
            state.uuids.pop(request, None)
            request.finish()

    def process(
        original: Callable[..., Any], renderer: Any, tokens: Any, mm_data: Any, *args: Any, **kwargs: Any
    ) -> Any:
        state, own_turn = vars(renderer).get(STATE), turn.get()
        if state is None:
            return original(renderer, tokens, mm_data, *args, **kwargs)
        waiting = state.waiting.pop((id(tokens), id(mm_data)), None)
        request = waiting or Request(state.claims)
        try:
            if own_turn:
                with edits.fall_back_on_error():
                    given = arguments(original, renderer, tokens, mm_data, *args, **kwargs)
                    request.run_ahead(renderer, tokens, mm_data, given)
                own_turn.result()
            with scoped(look_ahead.current, request):
                return original(renderer, tokens, mm_data, *args, **kwargs)
        finally:
            if not waiting:
                request.finish()

    for name in "render_chat_async", "render_cmpl_async":
        edits.wrap(renderer_class, name, render)
    edits.wrap(renderer_class, "_process_tokens_async", process_tokens)
    edits.wrap(renderer_class, "_process_multimodal", process)
