"""Appends the start and end of each decoding, preparation and encoder call to the file VLM_TP_HARNESS_STAGES.

It times stock and the shim alike, from outside both. vLLM's own timers for these stages are not exported by a server,
and the encoder's makes the host wait for the GPU.
"""

import functools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import wrapt


def _write(stage: str, start: float, end: float) -> None:
    with open(os.environ["VLM_TP_HARNESS_STAGES"], "a") as file:
        file.write(f"{stage} {start} {end}\n")


def _on_the_host(stage: str, original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    start = time.monotonic()
    try:
        return original(*args, **kwargs)
    finally:  # the shim ends a processor's run ahead of its turn by raising
        _write(stage, start, time.monotonic())


@functools.cache
def _waiter(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def _on_the_device(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Time the first rank's encoder. On a GPU another thread waits for the end, so that the host runs ahead as ever."""
    torch = sys.modules["torch"]
    has_items = args and getattr(args[0], "scheduled_encoder_inputs", args[0])
    if not has_items or torch.distributed.get_rank():
        return original(*args, **kwargs)
    if not torch.cuda.is_initialized():
        return _on_the_host("encoder", original, instance, args, kwargs)
    start, (before, after) = time.monotonic(), (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
    before.record()
    result = original(*args, **kwargs)
    after.record()

    def finish() -> None:
        after.synchronize()
        _write("encoder", start, start + before.elapsed_time(after) / 1000)

    _waiter(os.getpid()).submit(finish)
    return result


@functools.cache
def _time(holder: type, method: str, stage: str) -> None:
    if hasattr(holder, method):
        wrapt.wrap_function_wrapper(holder, method, functools.partial(_on_the_host, stage))


def _time_the_encoder(home: str, name: str, method: str) -> None:
    """Override the method on each runner, so that the time includes what the shim later wraps around the class's."""

    def construct(original: Any, runner: Any, args: Any, kwargs: Any) -> None:
        def encode(*args: Any, **kwargs: Any) -> Any:
            return _on_the_device(getattr(type(runner), method).__get__(runner), runner, args, kwargs)

        original(*args, **kwargs)
        setattr(runner, method, encode)

    def hook(module: Any) -> None:
        if hasattr(getattr(module, name, None), method):
            wrapt.wrap_function_wrapper(getattr(module, name), "__init__", construct)

    wrapt.register_post_import_hook(hook, home)


def _watch(homes: Any, name: str, method: str, stage: str) -> None:
    for home in homes:
        wrapt.register_post_import_hook(lambda module: _time(getattr(module, name, type), method, stage), home)


def _preparation(module: Any) -> None:
    """Time each model's processor class, since some replace `apply`."""

    def construct(original: Any, instance: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        _time(instance.__class__, "apply", "preparation")

    wrapt.wrap_function_wrapper(module.BaseMultiModalProcessor, "__init__", construct)


_watch(("vllm.multimodal.image", "vllm.multimodal.media.image"), "ImageMediaIO", "load_base64", "decoding")
_watch(("vllm.multimodal.video", "vllm.multimodal.media.video"), "VideoMediaIO", "load_base64", "decoding")
_time_the_encoder("vllm.v1.worker.gpu.mm.encoder_runner", "EncoderRunner", "execute_mm_encoder")
_time_the_encoder("vllm.v1.worker.cpu.encoder_runner", "EncoderRunner", "execute_mm_encoder")
_time_the_encoder("vllm.v1.worker.gpu_model_runner", "GPUModelRunner", "_execute_mm_encoder")
wrapt.register_post_import_hook(_preparation, "vllm.multimodal.processing")
