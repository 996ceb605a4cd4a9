"""Does a request's pixel work before its turn on vLLM's one thread for images, without touching the cache.

vLLM's processor runs twice. The first run, on any thread, can only ask what the cache holds, and ends once the missing
items are processed. The second is stock's, and gets the first one's results for the calls that it repeats. If the cache
has changed in between, its calls differ and it computes them itself.
"""

from __future__ import annotations

import io
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from PIL import Image

from ...context import scoped
from ...telemetry import events, shortcuts
from ...telemetry.records import Prepared, TookShortcut
from ..compat import processing
from .recorder import active, recorder_of
from .thread_count import count

current: ContextVar[Request | None] = ContextVar("the request that this thread prepares", default=None)
_image_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lock, _numbers = threading.Lock(), itertools.count(1)


class _FarEnough(BaseException):
    """Ends the first run."""


class Request:
    """What has been computed for one request. `claims` has each hash that some request is processing, and which."""

    def __init__(self, claims: dict[str, Request]) -> None:
        self.is_first_run, self._claims = False, claims
        self.number = 0  # in the order of first asking for an item. It waits only for lower ones, so never in a cycle
        self.depends_on: set[Future[None]] = set()  # earlier requests that will put its items into the cache
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self._outcomes: dict[Any, tuple[Future[Any], Any]] = {}

    def run_ahead(self, renderer: Any, tokens: Sequence[int], mm_data: Any, given: Mapping[str, Any]) -> None:
        """`given` are the other arguments of `_process_multimodal`. Errors are left to the second run."""
        if any(map(_may_share_a_file, _images(mm_data))):
            return
        start, processor, cache = time.perf_counter(), renderer.mm_processor, renderer._mm_processor_cache
        self.is_first_run = True
        with scoped(current, self), scoped(active, recorder_of(renderer)), suppress(Exception, _FarEnough):
            processing.apply(
                processor, tokens, mm_data, given, cache and _ReadOnly(partial(self._will_be_cached, cache))
            )
        self.is_first_run = False
        events.publish(TookShortcut(shortcuts.CONCURRENT_PREPROCESSING))
        events.publish(Prepared(count.threads().count, time.perf_counter() - start, requests=0))

    def _will_be_cached(self, cache: Any, mm_hash: str) -> bool:
        with _lock:
            if cache.is_cached_item(mm_hash):
                return True
            self.number = self.number or next(_numbers)
            owner = self if self.done.done() else self._claims.setdefault(mm_hash, self)
        if owner.number < self.number:
            self.depends_on.add(owner.done)
        return owner.number < self.number

    def call(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return or raise what the first run got from this call."""
        key = name, _identity([args, kwargs])
        outcome, _ = self._outcomes.pop(key, None) or (Future(), None)
        try:
            if not outcome.done():
                with scoped(current, None), ExitStack() as stack:
                    for lock in _locks_of(args):
                        stack.enter_context(lock)
                    if not self.is_first_run:
                        return stock(*args, **kwargs)
                    try:
                        outcome.set_result(stock(*args, **kwargs))
                    except Exception as error:
                        outcome.set_exception(error)
            if self.is_first_run:
                self._outcomes[key] = outcome, (args, kwargs)  # the key has their addresses
                if name == processing.MAIN:
                    raise _FarEnough
            return outcome.result()
        finally:
            del outcome  # an error's traceback has this frame, and in a cycle would keep the images

    def finish(self) -> None:
        with _lock:
            for mm_hash in [mm_hash for mm_hash, owner in self._claims.items() if owner is self]:
                del self._claims[mm_hash]
            self.done.set_result(None)
        self._outcomes.clear()


class _ReadOnly:
    def __init__(self, is_cached_item: Callable[[str], bool]) -> None:
        self.is_cached_item = is_cached_item

    def is_cached(self, hashes: Sequence[str]) -> list[bool]:
        return list(map(self.is_cached_item, hashes))

    def __getattr__(self, name: str) -> NoReturn:
        raise _FarEnough


def watch(processor: Any) -> None:
    """Route the processor's costly calls through the current request. On the instance, this wrapper is outermost."""
    for holder, name in (processor.info, "parse_mm_data"), (processor, "_get_mm_hashes"), (processor, processing.MAIN):
        vars(holder)[name] = partial(_call, holder, name)


def _call(holder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    stock, request = partial(getattr(type(holder), name), holder), current.get()
    return request.call(name, stock, *args, **kwargs) if request else stock(*args, **kwargs)


def _identity(value: Any) -> Any:
    """Return a key that has plain data by value, and all else by address."""
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    if type(value) in (list, tuple):
        return tuple(map(_identity, value))
    if type(value) is dict:
        return dict, _identity(list(value.items()))
    return _identity(hashed) if (hashed := processing.hashed_parts(value)) else id(value)


def _locks_of(value: Any) -> list[Any]:
    """Prompts may share a Pillow image, which reads its file and its EXIF on first use. Only one thread may do so.

    A broken file outlasts parsing unread. Two threads that read it at once can leave it half decoded, with no error.
    """
    shared = (each for image in _images(value) for each in (image, *_files_of(image)))
    with _lock:
        return [_image_locks.setdefault(key, threading.RLock()) for key in sorted(set(map(id, shared)))]


def _files_of(image: Image.Image) -> list[Any]:
    return [file for name in ("fp", "_fp") if (file := vars(image).get(name)) is not None]


def _may_share_a_file(image: Image.Image) -> bool:
    """The members of a tar file, for one, have one position between them. They have to be read in turn."""
    return not vars(image).get("_exclusive_fp") and any(type(file) is not io.BytesIO for file in _files_of(image))


def _images(value: Any) -> Iterator[Image.Image]:
    if isinstance(value, Image.Image):
        yield value
    else:
        for each in processing.contents(value):
            yield from _images(each)
