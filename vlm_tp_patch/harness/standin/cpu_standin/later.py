"""vLLM 0.8 and later: the wheel's own CPU platform, without its C++ extension."""

from __future__ import annotations

import gc
import inspect
import os
import sys
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import wrapt

ACTIVATIONS = (
    "silu_and_mul",
    "mul_and_silu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
)

sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]  # needs libcuda; vLLM allows for its absence


def _choose_platform(platforms: Any) -> None:
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"


def _platform(cpu: Any) -> None:
    platform = cpu.CpuPlatform
    stock = platform.check_and_update_config

    def check_and_update_config(config: Any) -> None:
        import vllm.triton_utils as triton

        if config.model_config and config.model_config.architectures == []:
            return  # an inner language model's, on which 0.28 fails. It shares what is set here with the outer one
        method, has_triton = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn"), triton.HAS_TRITON
        triton.HAS_TRITON = True  # asked for on x86, though the standalone runner does not use it
        stock(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"], triton.HAS_TRITON = method, has_triton  # it insists on spawn
        _shrink_kv_cache(config.cache_config)

    platform.check_and_update_config = staticmethod(check_and_update_config)
    platform.ray_device_key = "GPU"  # Ray hands these out by count, whether or not they exist
    platform.import_kernels = staticmethod(lambda: None)
    platform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _shrink_kv_cache(cache_config: Any) -> None:
    """Size the KV cache in MB. VLLM_CPU_KVCACHE_SPACE counts GB, and zeroing one is most of a tiny model's start-up."""
    megabytes = os.environ.get("VLM_TP_HARNESS_KV_MB")
    for name in ("cpu_kvcache_space_bytes", "kv_cache_memory_bytes"):
        if megabytes and getattr(cache_config, name, None):
            setattr(cache_config, name, int(megabytes) << 20)


def _message_queue(module: Any) -> None:
    """Waiting processes spin, and here that takes the cores from those that compute."""
    module.sched_yield = lambda: time.sleep(0.001)


def _teardown(_: Any) -> None:
    """Keep the heap frozen. A process that shuts down thaws it to free its GPU, and a fork then copies all of it."""
    gc.unfreeze = lambda: None


def _custom_op(module: Any) -> None:
    import torch

    from . import runner_ops

    for name in ("compute_slot_mapping_kernel_impl", "rejection_greedy_sample_kernel_impl"):
        setattr(torch.ops._C, name, getattr(runner_ops, name))
    module.CustomOp.dispatch_forward = lambda op, *_, **__: op.forward_native
    for name in (*ACTIVATIONS, "init_cpu_memory_env"):  # looked up, but never needed
        setattr(torch.ops._C, name, lambda *_: None)


def _ops(module: Any) -> None:
    from . import kernels, runner_ops

    for name, function in {**vars(kernels), **vars(runner_ops)}.items():
        if (name.startswith("cpu_") or name.endswith("_cpu")) and hasattr(module, name):
            setattr(module, name, function)
    module.cpu_attn_get_scheduler_metadata = lambda **_: None


def _sdpa_backend(module: Any) -> None:
    from .kernels import sdpa_backend_forward

    if hasattr(module, "TorchSDPABackendImpl"):
        module.TorchSDPABackendImpl.forward = sdpa_backend_forward


def _rejection_sampler(module: Any) -> None:
    from .runner_ops import rejection_greedy_sample_kernel_impl as kernel

    module.rejection_greedy_sample_kernel = defaultdict(lambda: kernel)  # launched as kernel[grid](...)


def _runner(module: Any) -> None:
    """Some CPU runners refuse drafts, for want of the kernel above. The runner that they extend has the rest."""
    runner, base = module.CPUModelRunner, module.GPUModelRunner
    if "spec decode is not supported" not in inspect.getsource(runner):
        return

    @wrapt.patch_function_wrapper(base, "__init__")
    def hide_draft(original: Any, self: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.speculative_config = None

    @wrapt.patch_function_wrapper(runner, "load_model")
    def load_draft(original: Any, self: Any, args: Any, kwargs: Any) -> None:
        self.speculative_config = self.vllm_config.speculative_config
        original(*args, **kwargs)
        if hasattr(self, "drafter") and not hasattr(self.drafter, "model"):
            passes: Any = SimpleNamespace(PostGradPassManager=None)  # they name compiled kernels, and don't run
            sys.modules.setdefault("vllm.compilation.pass_manager", passes)
            self.drafter.load_model(self.model)

    def drafts_to_list(self: Any, *_: Any, **__: Any) -> None:  # stock copies them on a CUDA stream
        if hasattr(self._draft_token_ids, "tolist"):
            self._draft_token_ids = self._draft_token_ids.tolist()

    runner._copy_draft_token_ids_to_cpu = drafts_to_list


def _communicator(module: Any) -> None:
    import torch

    if hasattr(module, "_CPUSHMDistributed"):  # 0.8 uses its shared-memory kernels without looking for them
        module._CPUSHMDistributed.__new__ = lambda *_: torch.distributed


def _experts(module: Any) -> None:
    """Have the portable kernel class take every shape, and leave the weights as they were loaded."""
    from .experts import apply

    if portable := getattr(module, "CPUUnquantizedExperts", None):
        for native in portable.__subclasses__():
            native._supports_current_device = staticmethod(lambda: False)
        portable._supports_grouped_gemm = staticmethod(lambda _: (True, None))
        portable.process_weights_after_loading, portable.apply = lambda *_: None, apply


def _linear_attention(module: Any) -> None:
    from .linear_attention import gated_delta_net

    @wrapt.patch_function_wrapper(module, "cpu_gdn_attention_core")  # it keeps the signature, the custom op's schema
    def core(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        gated_delta_net(*args)


HOOKS = {
    "model_executor.layers.fused_moe.experts.cpu_moe": _experts,
    "model_executor.layers.mamba.ops.cpu.gdn_attention": _linear_attention,
    "v1.worker.cpu_model_runner": _runner,
    "distributed.device_communicators.cpu_communicator": _communicator,
    "v1.sample.rejection_sampler": _rejection_sampler,
    "distributed.device_communicators.shm_broadcast": _message_queue,
    "distributed.parallel_state": _teardown,
    "platforms": _choose_platform,
    "platforms.cpu": _platform,
    "model_executor.custom_op": _custom_op,
    "_custom_ops": _ops,
    "_cpu_ops": _ops,
    "attention.backends.torch_sdpa": _sdpa_backend,
    "v1.attention.backends.cpu_attn": _sdpa_backend,
}
