"""What the patches need from vLLM, in the same form on every release."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...encoder.ranks.group import Ranks, TorchRanks
from ...observe.log import log

# Formats that hand whole tensors to each parameter's weight loader.
WHOLE_TENSOR_FORMATS = (
    *("auto", "hf", "pt", "safetensors", "npcache", "dummy", "mistral"),
    *("fastsafetensors", "runai_streamer", "instanttensor"),
)
PATIENCE = timedelta(seconds=15)
_failures = itertools.count()


def shared_store() -> Any:
    """torch.distributed's key-value store. Unlike a collective, waiting on it has a time limit on every rank."""
    return dist.distributed_c10d._get_default_store()


def lookup(root: Any, *paths: str) -> Any:
    """The value at the first dotted path that has one."""
    for path in paths:
        value = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)
        if value is not None:
            return value
    return None


def arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


class Engine:
    """The options that bear on a tower. `config` is a VllmConfig, or has the same attributes."""

    loading: Any = None  # the config of the model being built, for constructors that aren't given it

    def __init__(self, config: Any = None) -> None:
        self.config = config or Engine.loading
        self.multimodal = lookup(self.config, "model_config.multimodal_config")

    def get(self, *paths: str) -> Any:
        return lookup(self.config, *paths)

    @property
    def asks_for_data(self) -> bool:
        return bool(lookup(self.multimodal, "mm_encoder_tp_mode") == "data")

    def withdraw_data_mode(self) -> None:
        """For a tower that stays stock: vLLM must not share out images to layers that it has sharded."""
        if self.asks_for_data:
            self.multimodal.mm_encoder_tp_mode = "weights"

    @property
    def allows_graphs(self) -> bool:
        """Graphs are captured in the profiling run, so that their memory is counted."""
        eager = self.get("model_config.enforce_eager") or lookup(self.multimodal, "skip_mm_profiling")
        return self.config is not None and not eager

    @property
    def obstacle(self) -> str | None:
        """Why towers have to stay as stock builds them."""
        load_format = self.get("load_config.load_format.value", "load_config.load_format") or "auto"
        if str(load_format).lower() not in WHOLE_TENSOR_FORMATS:
            return f"load format {load_format} holds weights in stock's layout"
        if self.get("compilation_config.cudagraph_mm_encoder"):
            return "vLLM captures the encoder in its own CUDA graphs (cudagraph_mm_encoder)"
        if self.get("compilation_config.compile_mm_encoder"):
            return "vLLM compiles the encoder (compile_mm_encoder)"
        if os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0"):
            return "VLLM_BATCH_INVARIANT needs vLLM's own kernels"
        if self.get("lora_config.enable_tower_connector_lora"):
            return "LoRA adapters may change the tower"
        if self.get("offload_config.uva.cpu_offload_gb") or self.get("offload_config.prefetch.offload_group_size"):
            return "weights are offloaded to the CPU"
        return None


class Forbidden(Exception):
    """A collective was called by code that only some ranks run."""


class VllmRanks(Ranks):
    """vLLM's tensor-parallel group, with its communicators."""

    def __init__(self) -> None:
        from vllm.distributed import get_tp_group

        self.group = get_tp_group()
        super().__init__(self.group.rank_in_group, self.group.world_size)
        self.control = TorchRanks(self.group.cpu_group) if self.size > 1 else Ranks()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self.group.all_reduce(x)

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):  # see TorchRanks
            return self.group.all_gather(flat, 0)

    def exchange(self, message: Any) -> list[Any]:
        return self.control.exchange(message)

    def abandon(self, error: Exception) -> None:
        """vLLM hears errors from the last stage's first rank only, but it notices any worker's death."""
        from vllm.distributed import get_pp_group

        if self.size == 1:
            return
        heard = get_pp_group().is_last_rank and (self._all_are_raising() or self.rank == 0)
        if not heard:
            log().critical(
                "the vision encoder failed on rank %d; ending it to free its peers", self.rank, exc_info=error
            )
            os._exit(1)

    def _all_are_raising(self) -> bool:
        store, failure = shared_store(), f"vlm_tp_patch/failure/{next(_failures)}"
        store.set(f"{failure}/{dist.get_rank()}", "1")
        try:
            store.wait([f"{failure}/{rank}" for rank in self.group.ranks], PATIENCE)
        except RuntimeError:
            return False
        return True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Make the group's collectives raise, where they would otherwise hang."""

        def refuse(*_: Any, **__: Any) -> None:
            raise Forbidden

        names = [name for name in ("all_reduce", "all_gather", "gather") if name not in vars(self.group)]
        vars(self.group).update(dict.fromkeys(names, refuse))
        try:
            yield
        finally:
            for name in names:
                delattr(self.group, name)


def is_skipped(module: torch.nn.Module) -> bool:
    """Whether vLLM has put a placeholder here: no images are allowed, or another pipeline stage encodes them."""
    return type(module).__name__ in ("StageMissingLayer", "PPMissingLayer")


def has_parallel_layers(module: torch.nn.Module) -> bool:
    return any(
        base.__module__.startswith("vllm.") and "Parallel" in base.__name__
        for layer in module.modules()
        for base in type(layer).__mro__
    )


def is_quantized(linear: torch.nn.Linear, quant_config: Any, prefix: str) -> bool:
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with torch.device("meta"):
        layer = ReplicatedLinear(linear.in_features, linear.out_features, quant_config=quant_config, prefix=prefix)
    return "Unquantized" not in type(layer.quant_method).__name__
