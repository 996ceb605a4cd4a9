"""The patch `prefill-graphs`: vLLM's piecewise CUDA graphs for the prompts of multimodal models, beyond 512 tokens.

An image has 1,000 to 2,500 tokens, at which the language model is still bound by launches. vLLM's option for more sizes
would capture them all before the KV cache is known to have room, and FlashAttention 3 would split each such prefill's
keys, which takes time and memory. So the config stays stock's, and the worker adds the sizes after vLLM's own capture.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...distributed.group import Group, PeerLost
from ...distributed.sync import Unsupported
from ...encoder.cuda_graph.tuning import BYTES_PER_LAYER, MIN_BUDGET, on_each_rank, smallest_count, tune
from ...encoder.overrides import Override, apply_overrides, overridden, remove_overrides
from ...encoder.validate import tolerances
from ...encoder.validate.randomness import left_as_found, noise
from ...patching.edits import Edits, need
from ...patching.patch import Absent
from ...patching.registry import registry
from ..compat.config_view import VllmConfigView
from ..compat.vllm_group import VllmGroup
from . import memory
from .prefill_sizes import PATCH, PREFILL_SIZES, obstacle

SIZES = (*range(128, 2560, 128), *range(2560, 4096 + 1, 256))  # a matmul's tiles have 128 rows, so padding costs little
ACTIVATIONS = 32  # a generous count of a layer's live tensors, in hidden sizes for each token
Added = list[tuple[dict[Any, Any], Any]]  # our graphs, each by a piece's table and its key there


def apply(module: ModuleType, edits: Edits) -> None:
    from vllm.config import CompilationConfig

    if PREFILL_SIZES not in {field.name for field in dataclasses.fields(CompilationConfig)}:
        raise Absent("this vLLM has one list of capture sizes for prefill and decode")
    runner_class = need(module, "GPUModelRunner")
    need(runner_class, "_dummy_run")
    need(runner_class, "capture_model")

    @edits.fall_back_on_error()
    def reserve(runner: Any) -> None:
        if runner.model_config.multimodal_config is not None:
            added: Added = []
            take, free = partial(_take, runner, edits, added), partial(_remove, added)
            memory.reserve(runner.get_model(), memory.Reservation(edits, take, on_shutdown=free))

    edits.after(runner_class, "load_model", reserve)


def _take(runner: Any, edits: Edits, added: Added, budget: int) -> int:
    """Capture, if vLLM has. Unless its KV cache is extensible that comes later, so set an estimate aside until then."""
    config = VllmConfigView(runner.vllm_config)
    if not (config.allows_graphs and runner.supports_mm_inputs):
        return 0

    def prepare() -> PrefillGraphs:
        if reason := obstacle(config):
            raise Unsupported(reason)
        return PrefillGraphs(runner, VllmGroup(config), budget, added)

    try:
        graphs = on_each_rank(VllmGroup(config), prepare)
    except Unsupported as reason:
        _note(str(reason))
        return 0
    if not graphs.sizes:
        return 0
    if config.get("cache_config.enable_extensible_kv_cache"):
        return graphs.add_to_vllms(budget)
    allowance = max(MIN_BUDGET, graphs.estimated_bytes())

    def capture_model(*args: Any, **kwargs: Any) -> int:
        remove_overrides(once)
        nbytes = runner.capture_model(*args, **kwargs)
        with edits.fall_back_on_error(PeerLost), torch.inference_mode():
            graphs.add_to_vllms(allowance)
        return nbytes

    once = [Override(runner, "capture_model", capture_model)]
    apply_overrides(once)
    return allowance


def _note(reason: str) -> None:
    registry.note(PATCH, f"{PATCH} adds no capture sizes: {reason}")


class PrefillGraphs:
    """A `Region` whose sizes are a step's tokens. It is timed on vLLM's dummy run, as one request."""

    def __init__(self, runner: Any, group: Group, budget: int, added: Added) -> None:
        """Take the sizes that are sure to fit in `budget` bytes."""
        self.runner, self.group, self._added = runner, group, added
        self.num_layers = runner.model_config.get_num_layers(runner.parallel_config) + 1
        self._largest_stock = runner.compilation_config.max_cudagraph_capture_size
        limit = min(runner.max_num_tokens, runner.max_model_len)
        self.sizes = [size for size in SIZES if self._largest_stock < size <= limit]
        while self.sizes and max(MIN_BUDGET, self.estimated_bytes()) > budget:
            self.sizes.pop()
            if not self.sizes:
                raise Unsupported(f"the KV cache can spare {budget / 1e6:.0f} MB")

    def estimated_bytes(self) -> int:
        config = self.runner.model_config
        activations = self.sizes[-1] * ACTIVATIONS * config.get_hidden_size() * config.dtype.itemsize
        return int(activations + BYTES_PER_LAYER * self.num_layers * len(self.sizes))

    def add_to_vllms(self, budget: int) -> int:
        """Capture, and enter the sizes that win in vLLM's dispatch table. Return the bytes that they hold."""
        manager = self.runner.cudagraph_manager
        if manager.cudagraph_mode.mixed_mode().name != "PIECEWISE":  # the attention backend may have changed the mode
            return 0
        self.sizes = [size for size in self.sizes if size <= self.runner.max_model_len]  # vLLM may have fitted it since
        with left_as_found(self.runner.device):
            sizes, nbytes, reason = tune(self, self.group, budget)
        for size in sizes:
            for tokens in range(self._fewest_tokens(size), size + 1):
                manager._candidates.setdefault((tokens, 0), []).append(self._descriptor(size))
        if sizes:
            summary = f"capture sizes up to {max(sizes)} tokens"
            registry.note(PATCH, f"{PATCH} adds {summary}, which hold {nbytes / 1e6:.0f} MB")
        else:
            _note(reason or "none was faster")
        return nbytes

    def timed_call(self, size: int, replays: bool) -> Callable[[], Any]:
        return partial(self._run, self._fewest_tokens(size), size if replays else 0)

    def capture(self, sizes: Sequence[int]) -> None:
        """Run vLLM's capture again, for these sizes alone and in a pool of their own, which `clear` can free."""
        runner, descriptors = self.runner, list(map(self._descriptor, reversed(sizes)))
        pool = torch.cuda.graph_pool_handle()
        only_ours = [
            Override(runner.cudagraph_manager, "_capture_descs", {descriptors[0].cg_mode: descriptors}),
            Override(runner.cudagraph_manager, "capture_stream", None),
            Override(runner.cudagraph_manager, "hidden_states", None),  # the warm-up's; vLLM's own buffer is too short
            Override(runner.model_state, "capture_inner_cudagraphs", lambda *_: None),
            Override(runner.model_state.encoder_runner, "cudagraph_manager", None),
            *(Override(piece, "graph_pool", pool) for piece in _pieces()),
        ]
        before = [(piece.concrete_cudagraph_entries, set(piece.concrete_cudagraph_entries)) for piece in _pieces()]
        try:
            with overridden(only_ours):
                runner.capture_model(profile_only=True)
        finally:
            self._added += [(table, key) for table, keys in before for key in table.keys() - keys]

    def fault_at(self, size: int) -> str:
        got, wanted = self._run_on_noise(size, padded_to=size), self._run_on_noise(size, padded_to=0)
        return "" if tolerances.is_close(got, wanted, tolerances.HALF_KERNELS) else "a replay differs from eager code"

    def clear(self) -> None:
        _remove(self._added)

    def _run(self, tokens: int, padded_to: int) -> torch.Tensor:
        """Return the hidden states of one dummy request: from the graphs of `padded_to`, or for 0 from eager code."""
        from vllm.v1.worker.gpu.input_batch import InputBatch

        def with_real_rows(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **{**kwargs, "is_padding": False})  # or experts would skip them

        candidates = [self._descriptor(padded_to)] if padded_to else []
        table = self.runner.cudagraph_manager._candidates
        key: Any = tokens, 0  # without LoRA
        with overridden([Override(self.runner, "max_num_reqs", 1), Override(table, key, candidates)]), Edits() as edits:
            edits.wrap(InputBatch, "make_dummy", with_real_rows)
            try:
                return self.runner._dummy_run(tokens, skip_eplb=True)[0][:tokens]
            finally:
                self.runner.kv_connector.set_disabled(False)  # a dummy run that raises leaves it off

    def _run_on_noise(self, tokens: int, padded_to: int) -> torch.Tensor:
        embeddings = self.runner.model_state.dummy_inputs_embeds(tokens)
        embeddings.copy_(noise(embeddings.shape, device=embeddings.device))
        hidden_states = self._run(tokens, padded_to).clone()
        embeddings.zero_()
        return hidden_states

    def _fewest_tokens(self, size: int) -> int:
        return smallest_count(self.sizes, size, self._largest_stock)

    def _descriptor(self, size: int) -> Any:
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

        return BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, size, None)


def _remove(added: Added) -> None:
    while added:
        table, key = added.pop()
        table.pop(key, None)


def _pieces() -> list[Any]:
    """Return vLLM's wrappers of compiled pieces, which hold their graphs. They include any other engine's."""
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    return list(CUDAGraphWrapper._all_instances)
