"""Lends Pillow's fast paths to a thread for as long as it prepares a request. They serve what is not recorded."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image
from torch.compiler import is_compiling

from ..telemetry import events
from ..telemetry.records import Prepared
from . import pillow, pillow_memory
from .threads import Threads

MIN_PIXELS = 1 << 18  # in a request
MIN_EXPORTED = 2_000_000  # pixels. Pillow's own export is as fast while its copies fit in the CPU's cache
OPTIONS = "box", "reducing_gap"  # of a resize
Function = Callable[..., Any]


class _Lent(threading.local):
    is_preparing = False
    threads: Threads | None = None
    error: Exception | None = None


class Preparer:
    """Outside `preparing()`, and on other threads, its wrappers only pass the call on."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        """`on_error` is told of an error in a shortcut, once stock's code has got through the same request."""
        self._on_error, self._lent = on_error, _Lent()

    def wrap(self, wrap: Callable[[Any, str, Function], None]) -> None:
        """Have `wrap(holder, name, wrapper)` put the wrappers in place. Each takes the original first."""
        wrap(Image.Image, "resize", self._resize)
        wrap(Image.Image, "__array_interface__", self._export)

    @contextlib.contextmanager
    def preparing(self, pixels: int, threads: Threads | None) -> Iterator[None]:
        """Lend `threads` for a request with so many pixels. With None it runs as stock."""
        if not pixels or self._lent.is_preparing:
            yield
            return
        lent, start, threads = self._lent, time.perf_counter(), threads if pixels >= MIN_PIXELS else None
        lent.is_preparing, lent.threads, lent.error = True, threads, None
        used = threads.count if threads and threads.are_free else 1
        try:
            yield
        finally:
            error, lent.error = lent.error, None
            lent.is_preparing, lent.threads = False, None
        if error:
            self._on_error(error)
        events.publish(Prepared(used, time.perf_counter() - start))

    def _attempt(self, image: Image.Image, shortcut: Callable[[Threads], Any]) -> Any:
        """Return `shortcut(threads)`, or None for stock's code, which also shows whether the input is at fault."""
        threads = None if is_compiling() else self._lent.threads
        if threads is None or not pillow.is_plain(image):
            return None
        image.load()  # outside the attempt: Pillow raises for a corrupt file once, and then returns what it has
        self._lent.threads = None  # the shortcut's own calls are stock's
        try:
            return shortcut(threads) if isinstance(image.im, pillow_memory.CORE) else None
        except Exception as error:
            self._lent.error = error
            return None
        finally:
            self._lent.threads = threads

    def _resize(self, stock: Function, image: Image.Image, *args: Any, **kwargs: Any) -> Any:
        def in_strips(threads: Threads) -> Any:
            by_place = dict(zip(("size", "resample"), args))
            given = {**by_place, **kwargs}
            size, resample = given.pop("size", None), given.pop("resample", None)
            resample = Image.Resampling.BICUBIC if resample is None else resample
            is_usual = len(args) < 3 and by_place.keys().isdisjoint(kwargs)
            is_usual &= all(given[name] is None and name in OPTIONS for name in given)
            return pillow.resize_in_strips(threads, stock, image, size, resample) if is_usual else None

        return self._attempt(image, in_strips) or stock(image, *args, **kwargs)

    def _export(self, stock: Function, image: Image.Image) -> Any:
        def in_one_copy(_: Threads) -> Any:
            if image.mode != "RGB" or image.width * image.height < MIN_EXPORTED or not pillow_memory.can_export():
                return None
            out = pillow_memory.export(image)
            return {"version": 3, "data": out.data.toreadonly(), "shape": out.shape, "typestr": out.dtype.str}

        return self._attempt(image, in_one_copy) or stock(image)
