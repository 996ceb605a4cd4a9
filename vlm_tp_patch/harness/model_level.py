"""vLLM's model class and loader on real ranks, without the engine around them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from .ranks import on_ranks
from .runners import engine_config

SLICES = [(112, 112), (56, 84), (140, 70), (56, 84), (30, 200)]


@contextlib.contextmanager
def loaded(engine_args: Mapping[str, Any]) -> Iterator[Any]:
    """Yield this rank's model. Use it in a function that `on_ranks` runs."""
    import torch
    import torch.distributed as dist

    config = engine_config({**engine_args, "tensor_parallel_size": dist.get_world_size()})
    with current(config), torch.no_grad():
        join_groups()
        yield get_model(config)


def current(config: Any) -> contextlib.AbstractContextManager[Any]:
    import vllm.config

    return getattr(vllm.config, "set_current_vllm_config", contextlib.nullcontext)(config)


def join_groups() -> None:
    """Make torch.distributed's ranks one TP group of vLLM's."""
    import torch.distributed as dist
    from vllm import distributed

    size = dist.get_world_size()
    distributed.init_distributed_environment(size, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
    distributed.ensure_model_parallel_initialized(size, 1)


def get_model(config: Any) -> Any:
    import vllm.config
    from vllm.model_executor import model_loader

    takes = inspect.signature(model_loader.get_model).parameters
    parts = {"vllm_config": config} if "vllm_config" in takes else {name: getattr(config, name, None) for name in takes}
    if "multimodal_config" in parts:
        parts["multimodal_config"] = parts["multimodal_config"] or vllm.config.MultiModalConfig()
    return model_loader.get_model(**parts)


def minicpm_features(engine_args: Mapping[str, Any], size: int) -> list[Any]:
    """Return every rank's features for slices of different sizes. The engine would need the model's remote code."""
    return on_ranks(size, _minicpm_rank, engine_args)


def _minicpm_rank(engine_args: Mapping[str, Any]) -> Any:
    import torch

    generator = torch.Generator().manual_seed(0)
    slices = [torch.randn(3, *size, generator=generator) for size in SLICES]
    with loaded(engine_args) as model:
        return model.get_vision_hidden_states({"pixel_values": slices}).numpy()
