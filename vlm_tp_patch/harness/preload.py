"""What the fork server imports once, so that each call and each of its workers need not."""

from __future__ import annotations

import contextlib
import gc
import importlib

from . import environment

TOWERS = ("torch", "torch.distributed", "timm")
MODELS = (
    *("transformers.modeling_utils", "vllm.entrypoints.llm"),
    *("vllm.model_executor.model_loader", "vllm.model_executor.layers.rotary_embedding"),
)
# vLLM imports these only as an engine starts. Found with PYTHONPROFILEIMPORTTIME=1; a missing one is no error.
WITH_0_5 = ("vllm.attention.backends.xformers", "vllm.worker.worker")
WITH_LATER = (
    *("vllm.v1.worker.cpu_worker", "vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor"),
    *("vllm.executor.ray_utils", "vllm.entrypoints.common.cli_args", "vllm.v1.worker.cpu.standalone_model_runner"),
    *("vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers.quantization.online.base"),
    *("mistral_common.protocol.instruct.request", "mistral_common.protocol.instruct.validator"),
)


def _modules(on_gpu: bool) -> tuple[str, ...]:
    if on_gpu:  # an import may initialise CUDA, which no fork survives; `bench` comes here without a GPU too
        return () if environment.gpu_count() else TOWERS
    release = environment.release()
    return (*TOWERS, *MODELS, *(() if not release else WITH_0_5 if release < (0, 6) else WITH_LATER))


def run(on_gpu: bool) -> None:
    for module in _modules(on_gpu):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()  # or each fork's collections would walk, and so copy, all of this
