"""Decides which shortcuts hold, and lends them to a thread for as long as it prepares a request."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch.compiler import is_compiling

from ..telemetry import events
from ..telemetry.records import LEFT_AS_STOCK, Fallback, Prepared
from . import pillow, tables, transforms, trials
from .mode import STEPS, InParts, may_compile
from .tensors import PartlyWritten
from .threads import Threads

OWNER = "image-preparation"
LEAST_PIXELS = 1 << 18  # in a request. With fewer, looking at each call costs more than it gains
# With two threads and fewer pixels, the table and torch's other steps lose more to new pages than they gain.
LEAST_PIXELS_FOR_TWO, REORDERING = 1 << 22, (torch.Tensor.contiguous, torch.Tensor.reshape)
TORCHVISION = "torchvision.transforms"  # transformers has imported it, if it is installed
Function = Callable[..., Any]


class Shortcuts:
    """Those that have passed their trials. `numpy_steps` are Hugging Face's, by name."""

    def __init__(self, count: int, numpy_steps: Mapping[str, Function]) -> None:
        self.threads = Threads(count)
        threads = Threads(count)  # what the trials' small parts show of crowding means nothing
        orders = [order for order in pillow.ORDERS if _passes(partial(trials.pillows_order, threads, order))]
        self.columns_first = orders[0] if _noted("Pillow's resize", bool(orders)) else None
        self.exports = _noted("Pillow's array interface", _passes(partial(trials.pillows_export, threads)))
        self.numpy_steps = {
            name
            for name, step in numpy_steps.items()
            if _noted(name, _passes(partial(trials.numpy_step, threads, name, step)))
        }
        self.looks_up = TORCHVISION in sys.modules and _noted("ToTensor", _passes(partial(trials.table, threads)))
        self._torch_steps: dict[Function, Function] | None = None

    def torch_steps(self) -> dict[Function, Function]:
        """Not a `cached_property`: before Python 3.12 that holds a lock, on which a forked child would hang."""
        if self._torch_steps is None:
            threads = Threads(self.threads.count)
            passed = [name for name in STEPS if _noted(name, _passes(partial(trials.torch_steps, threads, name)))]
            self._torch_steps = {function: step for name in passed for function, step in STEPS[name].items()}
        return self._torch_steps


def _passes(trial: Callable[[], bool]) -> bool:
    with contextlib.suppress(Exception):
        return trial()
    return False


def _noted(name: str, passed: bool) -> bool:
    if not passed:
        events.publish(Fallback(OWNER, OWNER, f"{name} {LEFT_AS_STOCK}", "its trial did not give stock's bits"))
    return passed


def _by_name(stock: Function, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Nothing for a call that `stock` will refuse."""
    try:
        return inspect.signature(stock).bind(*args, **kwargs).arguments
    except TypeError:
        return {}


class _Lent(threading.local):
    is_preparing = all_gain = False
    shortcuts: Shortcuts | None = None
    mode: InParts | None = None
    error: Exception | None = None


class Preparer:
    """Outside `preparing()`, and on other threads, its wrappers only pass the call on."""

    def __init__(self, numpy_steps: Mapping[str, Function], on_error: Callable[[Exception], None]) -> None:
        """`on_error` is told of an error in a shortcut, once stock's code has got through the same request."""
        self._numpy_steps, self._on_error = numpy_steps, on_error
        self._shortcuts: dict[int, Shortcuts] = {}
        self._lent = _Lent()

    def wrap(self, wrap: Callable[[Any, str, Function], None], numpy_home: Any) -> None:
        """Have `wrap(holder, name, wrapper)` put the wrappers in place. Each takes the original first."""
        wrap(Image.Image, "resize", self._resize)
        wrap(Image.Image, "__array_interface__", self._export)
        if TORCHVISION in sys.modules:
            wrap(sys.modules[TORCHVISION].Compose, "__call__", self._compose)
        for name in self._numpy_steps:
            wrap(numpy_home, name, partial(self._numpy_step, name))

    @contextlib.contextmanager
    def preparing(self, pixels: int, threads: int, insist: bool) -> Iterator[None]:
        """For a request with so many pixels. Unless the user insists on `threads`, they rest while cores are short."""
        if not pixels or self._lent.is_preparing:
            yield
            return
        lent, start = self._lent, time.perf_counter()
        lent.is_preparing, lent.error = True, None
        try:
            used = self._attempt(self._lend, pixels, threads, insist) or 1
            yield
        finally:
            error, lent.error = lent.error, None
            lent.is_preparing, lent.shortcuts, lent.mode = False, None, None
        if error:
            self._on_error(error)
        events.publish(Prepared(used, time.perf_counter() - start))

    def _lend(self, pixels: int, threads: int, insist: bool) -> int:
        """Choose this thread's shortcuts, and return how many threads they use."""
        if pixels < LEAST_PIXELS or threads == 1:
            return 1
        if threads not in self._shortcuts:
            self._shortcuts[threads] = Shortcuts(threads, self._numpy_steps)
        shortcuts = self._shortcuts[threads]
        if shortcuts.threads.crowding and not insist:
            return 1
        self._lent.all_gain = all_gain = threads > 2 or pixels >= LEAST_PIXELS_FOR_TWO
        if torch.get_num_threads() == 1:  # with more, torch divides by itself
            steps = {stock: step for stock, step in shortcuts.torch_steps().items() if all_gain or stock in REORDERING}
            self._lent.mode = InParts(shortcuts.threads, steps, self._attempt)
        self._lent.shortcuts = shortcuts
        return threads

    def _attempt(self, shortcut: Function, *args: Any) -> Any:
        """Return `shortcut(*args)`, or None if it raises. Stock's code then shows whether the input was at fault."""
        try:
            return shortcut(*args)
        except PartlyWritten:
            raise
        except Exception as error:
            self._lent.error = error
            return None

    def _shortcuts_for(self, image: Any = None) -> Shortcuts | None:
        """Decode `image` outside any attempt: Pillow raises for a corrupt file once, and then returns what it has."""
        if is_compiling() or self._lent.shortcuts is None:
            return None
        if isinstance(image, Image.Image):
            image.load()
        return self._lent.shortcuts

    def on_pixels(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for functions whose torch calls are on pixels. On tokens there are many, and each would pay."""
        mode, self._lent.mode = self._lent.mode, None
        try:
            is_used = mode and self._attempt(may_compile, *args, *kwargs.values()) is False
            with mode if mode and is_used else contextlib.nullcontext():
                return stock(*args, **kwargs)
        finally:
            self._lent.mode = mode

    def _resize(self, stock: Function, image: Image.Image, *args: Any, **kwargs: Any) -> Any:
        def in_strips(lent: Shortcuts) -> Any:
            given = _by_name(stock, image, *args, **kwargs)
            _, size, resample = (given.pop(name, None) for name in ("self", "size", "resample"))
            resample = Image.Resampling.BICUBIC if resample is None else resample
            is_plain = all(value is None for value in given.values()) and pillow.can_resize(image, size, resample)
            if lent.columns_first and is_plain:
                return pillow.resize(lent.threads, stock, image, size, resample, lent.columns_first(image.size, size))
            return None

        lent = self._shortcuts_for(image)
        return (lent and self._attempt(in_strips, lent)) or stock(image, *args, **kwargs)

    def _export(self, stock: Function, image: Image.Image) -> Any:
        def in_strips(threads: Threads) -> Any:
            return pillow.export(threads, image) if pillow.can_export(threads, image) else None

        lent = self._shortcuts_for(image)
        return (lent and lent.exports and self._attempt(in_strips, lent.threads)) or stock(image)

    def _compose(self, stock: Function, chain: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = sys.modules[TORCHVISION]

        def ends_in_a_table() -> bool:
            last = chain.transforms[-2:] if type(chain.transforms) is list else []
            return list(map(type, last)) == [kinds.ToTensor, kinds.Normalize] and not tables.has_hooks(last[1])

        def look_up(threads: Threads) -> Any:
            return tables.look_up(threads, chain.transforms[-2:], image) if tables.can_look_up(image) else None

        lent, is_usual = self._shortcuts_for(), len(args) == 1 and not kwargs
        if not (lent and lent.looks_up and self._lent.all_gain and is_usual and self._attempt(ends_in_a_table)):
            return stock(chain, *args, **kwargs)
        image = stock(kinds.Compose(chain.transforms[:-2]), *args)
        self._shortcuts_for(image)
        result = self._attempt(look_up, lent.threads)
        return stock(kinds.Compose(chain.transforms[-2:]), image) if result is None else result

    def _numpy_step(self, name: str, stock: Function, *args: Any, **kwargs: Any) -> Any:
        def by_rows(threads: Threads) -> Any:
            given = _by_name(stock, *args, **kwargs)
            return getattr(transforms, name)(threads, stock, **given) if given else None

        lent = self._shortcuts_for()
        result = self._attempt(by_rows, lent.threads) if lent and name in lent.numpy_steps else None
        return stock(*args, **kwargs) if result is None else result
