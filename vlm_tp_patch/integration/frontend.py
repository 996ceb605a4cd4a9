"""Runs vLLM's multimodal processors with the fast paths of `preprocess`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from transformers import image_transforms

from ..patching.edits import Edits, need
from ..patching.registry import registry
from ..preprocess import cores, pillow
from ..preprocess.preparer import Preparer
from .compat import processing


class ThreadCount:
    """The default number of threads: the cores that the last configured engine leaves, up to OMP_NUM_THREADS."""

    def __init__(self) -> None:
        # Read now, because vLLM sets the variable itself as it starts its workers.
        given = "" if processing.OMP_IS_VLLMS in os.environ else os.environ.get("OMP_NUM_THREADS", "")
        self._limit = int(given) if given.isdecimal() and int(given) else sys.maxsize
        self._spare = cores.spare(engine_processes=1, front_ends=1)

    def learn(self, config: Any) -> None:
        self._spare = cores.spare(*processing.processes(config))

    def __call__(self) -> int:
        return min(self._limit, self._spare)


def apply(module: ModuleType, edits: Edits) -> None:
    count = ThreadCount()
    numpy_steps = {name: need(image_transforms, name) for name in ("rescale", "normalize")}
    preparer = Preparer(numpy_steps, edits.fail)

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chosen, threads, pixels, is_on_pixels = registry.settings.threads, 1, 0, False
        with edits.fall_back_on_error():
            threads, is_on_pixels = chosen or count(), processing.has_vllms_processor(*args, *kwargs.values())
            pixels = processing.pixels(*args, *kwargs.values())
        with preparer.preparing(pixels, threads, insist=bool(chosen)):
            return preparer.on_pixels(original, *args, **kwargs) if is_on_pixels else original(*args, **kwargs)

    def apply_orientation(original: Callable[..., Any], image: Any) -> Any:
        with ExitStack() as stack:
            with edits.fall_back_on_error():
                if registry.settings.threads != 1:
                    stack.enter_context(pillow.without_a_copy(image))
            return original(image)

    for holder, method in processing.decoding_functions():
        edits.wrap(holder, method, apply_orientation)
    for holder, method in processing.processor_methods(module):
        edits.wrap(holder, method, prepare)
    for holder, method in processing.pixel_methods(module):
        edits.wrap(holder, method, preparer.on_pixels)
    config_class = need(sys.modules["vllm.config"], "VllmConfig")
    edits.after(config_class, "__post_init__", edits.fall_back_on_error()(count.learn))
    preparer.wrap(edits.wrap, image_transforms)
