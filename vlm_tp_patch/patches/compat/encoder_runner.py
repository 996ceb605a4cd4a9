"""The object through which a model runner encodes each step's images, videos and clips."""

from __future__ import annotations

import inspect
from importlib import import_module
from typing import Any

from ...hooks.modules import source_path

PREPARE, ENCODE = "prepare_mm_inputs", "execute_mm_encoder"
ON_GPU, ON_CPU = "vllm.v1.worker.gpu.mm.encoder_runner", "vllm.v1.worker.cpu.encoder_runner"
EARLIER_RUNNER = "vllm.v1.worker.gpu_model_runner"  # it encodes by itself


def exists() -> bool:
    """Whether every engine of this release has one. It imports nothing."""
    return source_path(ON_GPU) is not None and source_path(EARLIER_RUNNER) is None


def classes() -> list[Any]:
    from vllm.platforms import current_platform

    homes = [ON_GPU, ON_CPU] if current_platform.is_cpu() else [ON_GPU]
    return [getattr(import_module(home), "EncoderRunner", None) for home in homes if source_path(home)]


def obstacle() -> str | None:
    if not exists():
        return "this vLLM's model runner has no encoder call that items could be shared at"
    for kind in classes():
        if not (hasattr(kind, PREPARE) and hasattr(kind, ENCODE)):
            return f"this vLLM has no EncoderRunner with {PREPARE} and {ENCODE}"
        if list(inspect.signature(getattr(kind, ENCODE)).parameters) != ["self", "mm_kwargs"]:
            return f"this vLLM's {ENCODE} takes other arguments"
    return None
