"""The patch `image-preparation`: Pillow's fast paths inside vLLM's processors, and no needless copies of an image."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from PIL import Image

from ...context import scoped
from ...patching.edits import Edits, need
from ...preprocess import pillow_memory
from ...preprocess.preparer import Preparer
from ..compat import processing
from .thread_count import count, is_switched_on

DECODER, PARSER, UPRIGHT = "vllm.multimodal.media.image", "vllm.multimodal.parse", "normalize_image"
_is_parsed: ContextVar[bool] = ContextVar("the images have been parsed before, and so are vLLM's own", default=False)


def apply(module: ModuleType, edits: Edits) -> None:
    preparer = Preparer(edits.fail)

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pixels, threads = 0, None
        with edits.fall_back_on_error():
            pixels = processing.pixels(*args, *kwargs.values())
            threads = count.threads() if is_switched_on() else None
        with preparer.preparing(pixels, threads):
            return original(*args, **kwargs)

    for holder, method in processing.processor_methods(module):
        edits.wrap(holder, method, prepare)
    config_class = need(sys.modules["vllm.config"], "VllmConfig")
    edits.after(config_class, "__post_init__", edits.fall_back_on_error()(count.learn))
    preparer.wrap(edits.wrap)
    _avoid_copies(module.BaseMultiModalProcessor, edits)


def _avoid_copies(processor_class: type, edits: Edits) -> None:
    """vLLM turns an image upright as it decodes it, and again if the cache lacks it. Each time Pillow copies it."""

    def after_decoding(original: Callable[..., Any], image: Any) -> Any:
        with ExitStack() as stack:
            with edits.fall_back_on_error():
                if is_switched_on():
                    pillow_memory.keep_freed_blocks()
                    stack.enter_context(pillow_memory.without_a_copy(image))
            return original(image)

    def find_missing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with scoped(_is_parsed, is_switched_on()):
            return original(*args, **kwargs)

    def after_parsing(original: Callable[..., Any], image: Any) -> Any:
        with edits.fall_back_on_error():
            if _is_parsed.get() and type(image) is Image.Image and pillow_memory.is_upright(image):
                return pillow_memory.copy_on_write(image)
        return original(image)

    for home, wrapper in (sys.modules.get(DECODER), after_decoding), (sys.modules.get(PARSER), after_parsing):
        if hasattr(home, UPRIGHT):
            edits.set(home, UPRIGHT, partial(wrapper, getattr(home, UPRIGHT)))
    if hasattr(processor_class, "_get_cache_missing_items"):
        edits.wrap(processor_class, "_get_cache_missing_items", find_missing)
