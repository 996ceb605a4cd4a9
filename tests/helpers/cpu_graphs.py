"""A stand-in for CUDA's graphs on a CPU: a capture records torch's operators, and a replay repeats them in place.

As on a GPU, a replay runs no Python, keeps the values that the capture read, and includes the collectives.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from towers import replay_every_size

from vlm_tp_patch.encoder.cuda_graph import graph, signature
from vlm_tp_patch.integration.compat.config_view import VllmConfigView


def _wait(result):
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject):
            work.wait()
    return result


class CpuGraph(TorchDispatchMode):
    is_capturing = False
    replays = 0

    def __init__(self):
        super().__init__()
        self.steps = []

    def capture_begin(self, *_, **__):
        CpuGraph.is_capturing = True
        self.__enter__()

    def capture_end(self):
        CpuGraph.is_capturing = False
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.Tag.inplace_view not in op.tags:
            self.steps.append((op, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        CpuGraph.replays += 1
        for op, args, kwargs, recorded in self.steps:
            for old, new in zip(tree_leaves(recorded), tree_leaves(_wait(op(*args, **kwargs)))):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def _capturing(recorder, *_, **__):
    recorder.capture_begin()
    try:
        yield
    finally:
        recorder.capture_end()


def install():
    """From now on the shim captures graphs in this process, at a few sizes and whatever their timing."""
    from vllm.distributed import parallel_state

    def nothing(*_, **__):
        return 0

    cuda = torch.cuda
    cuda.CUDAGraph, cuda.graph, cuda.is_current_stream_capturing = CpuGraph, _capturing, lambda: CpuGraph.is_capturing
    cuda.synchronize = cuda.empty_cache = cuda.memory_reserved = cuda.graph_pool_handle = cuda.Stream = nothing
    cuda.get_sync_debug_mode = cuda.set_sync_debug_mode = nothing
    cuda.stream = parallel_state.graph_capture = contextlib.nullcontext
    graph.weak_alias = lambda x: x
    signature.PACKED_SIZES = 256, 512, 1024
    replay_every_size()
    VllmConfigView.allows_graphs = True


def use_a_varlen_kernel(unwritten=0.0):
    """Give vLLM's SDPA attention FlashAttention's way with padding: rows past the last segment are `unwritten`.

    And as there, a NaN among their values reaches the last segment.
    """
    from vllm.v1.attention.ops import vit_attn_wrappers

    def attend(q, k, v, scale=None, cu_seqlens=None, enable_gqa=False):
        bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        output = torch.full_like(q, unwritten, memory_format=torch.contiguous_format)
        for start, end in zip(bounds, bounds[1:]):
            if start < end:
                parts = (x[:, start:end] for x in (q, k, v))
                output[:, start:end] = vit_attn_wrappers.apply_sdpa(*parts, scale=scale, enable_gqa=enable_gqa)
                output[:, start:end] += 0 * v[:, end : end + 1].sum()
        return output

    use_a_varlen_kernel.library = library = torch.library.Library("vllm", "IMPL")
    library.impl("torch_sdpa_wrapper", attend, "CPU", allow_override=True)
