"""vLLM 0.5: its CPU executor has no speculative decoding, so the GPU executor and workers run on the CPU."""

from __future__ import annotations

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

KV_BLOCKS = 512


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _utils(utils: Any) -> None:
    import torch

    utils.is_cpu = lambda: True
    utils.cuda_device_count_stateless = lambda: 8
    utils.CudaMemoryProfiler.current_memory_usage = lambda _: 0
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing


def _groups(state: Any) -> None:
    import torch

    stock = state.GroupCoordinator.all_reduce

    def all_reduce(group: Any, x: Any) -> Any:  # for CPU tensors it calls Intel's copy of torch.distributed
        intel = ModuleType("intel_extension_for_pytorch")
        vars(intel).update(distributed=torch.distributed, __spec__=importlib.machinery.ModuleSpec(intel.__name__, None))
        sys.modules.setdefault(intel.__name__, intel)
        return stock(group, x)

    state.GroupCoordinator.all_reduce = all_reduce
    gather = torch.distributed.all_gather_into_tensor  # unlike NCCL, gloo minds the shapes
    torch.distributed.all_gather_into_tensor = lambda out, x, **rest: gather(out.view(-1), x.reshape(-1), **rest)
    # gloo's thread may not write to inference tensors
    state.GroupCoordinator.gather = torch.inference_mode(False)(state.GroupCoordinator.gather)


def _ops(ops: Any) -> None:
    from .kernels import attend, locate

    def reshape_and_cache(key: Any, value: Any, keys: Any, values: Any, slots: Any, *_: Any) -> None:
        block, offset = slots // values.shape[3], slots % values.shape[3]
        keys[block, :, :, offset] = key.unflatten(-1, (keys.shape[2], -1))
        values[block, :, :, offset] = value

    def paged(
        out: Any, q: Any, keys: Any, values: Any, _: Any, scale: float, tables: Any, lengths: Any, size: int, *__: Any
    ) -> None:
        for i, length in enumerate(lengths.tolist()):
            block, offset = locate(tables[i], length, size)
            out[i] = attend(q[i, None], keys[block, :, :, offset].flatten(2), values[block, :, :, offset], scale)[0]

    ops.reshape_and_cache, ops.paged_attention_v1 = reshape_and_cache, paged
    ops.paged_attention_v2 = lambda out, _sums, _maxima, _scratch, *rest: paged(out, *rest)


def _xformers(backend: Any) -> None:
    from .kernels import attend_prompts

    def prefill(impl: Any, q: Any, k: Any, v: Any, batch: Any, *_: Any, **__: Any) -> Any:
        return attend_prompts(q, k, v, batch.seq_lens, impl.scale)

    backend.XFormersImpl._run_memory_efficient_xformers_forward = prefill


def _rotary(module: Any) -> None:
    batched = module.RotaryEmbedding.forward_native

    def forward_native(layer: Any, *inputs: Any) -> Any:
        return tuple(out[0] for out in batched(layer, *(x[None] for x in inputs)))

    module.RotaryEmbedding.forward_native = forward_native


def _worker(module: Any) -> None:
    import torch

    def init_device(worker: Any) -> None:
        worker.device, layout = torch.device("cpu"), worker.parallel_config
        address = worker.distributed_init_method
        module.init_distributed_environment(layout.world_size, worker.rank, address, worker.local_rank, "gloo")
        module.ensure_model_parallel_initialized(layout.tensor_parallel_size, layout.pipeline_parallel_size)
        module.set_random_seed(worker.model_config.seed)

    module.Worker.init_device = init_device
    module.Worker.determine_num_available_blocks = lambda _: (KV_BLOCKS, 0)


def _engine(module: Any) -> None:
    def executor(config: Any) -> Any:
        from vllm.executor.multiproc_gpu_executor import MultiprocessingGPUExecutor

        return MultiprocessingGPUExecutor

    module.LLMEngine._get_executor_cls = staticmethod(executor)


def _draft_counters(module: Any) -> None:
    import torch

    def init_gpu_tensors(sampler: Any, *_: Any) -> None:
        sampler.num_accepted_tokens, sampler.num_emitted_tokens = torch.tensor(0), torch.tensor(0)

    module.SpecDecodeBaseSampler.init_gpu_tensors = init_gpu_tensors


def _minicpm(module: Any) -> None:
    import torch

    if hasattr(module, "BaseResampler"):  # which is moved to "cuda"
        module.BaseResampler.to = lambda self, device=None, **rest: torch.nn.Module.to(self, **rest)


HOOKS = {
    "utils": _utils,
    "distributed.parallel_state": _groups,
    "distributed.device_communicators.pynccl": lambda m: setattr(m, "NCCLLibrary", None),  # vLLM then goes without
    "distributed.device_communicators.shm_broadcast": lambda m: setattr(m, "RINGBUFFER_SLEEP_INTERVAL", 0.001),
    "_custom_ops": _ops,
    "attention.selector": lambda m: setattr(m, "which_attn_to_use", lambda *_, **__: m._Backend.XFORMERS),
    "attention.backends.xformers": _xformers,
    "model_executor.custom_op": lambda m: setattr(m.CustomOp, "dispatch_forward", lambda op: op.forward_native),
    "model_executor.layers.rotary_embedding": _rotary,
    "model_executor.layers.spec_decode_base_sampler": _draft_counters,
    "model_executor.models.minicpmv": _minicpm,
    "spec_decode.metrics": lambda m: setattr(m.AsyncMetricsCollector, "init_gpu_tensors", _nothing),
    "worker.worker": _worker,
    "engine.llm_engine": _engine,
}
