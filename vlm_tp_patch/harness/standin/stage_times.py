"""Appends how long vLLM takes to decode and to prepare each image to the file that VLM_TP_HARNESS_STAGES names.

It times stock and the shim alike, from outside both.
"""

import functools
import os
import time
from typing import Any

import wrapt


def _timed(stage: str, original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    start = time.perf_counter()
    result = original(*args, **kwargs)
    with open(os.environ["VLM_TP_HARNESS_STAGES"], "a") as file:
        file.write(f"{stage} {time.perf_counter() - start}\n")
    return result


@functools.cache
def _time(holder: type, method: str, stage: str) -> None:
    wrapt.wrap_function_wrapper(holder, method, functools.partial(_timed, stage))


def _decoding(module: Any) -> None:
    if hasattr(module, "ImageMediaIO"):
        _time(module.ImageMediaIO, "load_base64", "decoding")


def _preparation(module: Any) -> None:
    """Time each model's processor class, since some replace `apply`."""

    def construct(original: Any, instance: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        _time(instance.__class__, "apply", "preparation")

    wrapt.wrap_function_wrapper(module.BaseMultiModalProcessor, "__init__", construct)


for _home in ("vllm.multimodal.image", "vllm.multimodal.media.image"):
    wrapt.register_post_import_hook(_decoding, _home)
wrapt.register_post_import_hook(_preparation, "vllm.multimodal.processing")
