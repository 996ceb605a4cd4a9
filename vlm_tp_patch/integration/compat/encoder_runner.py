"""Routes the encoder call of vLLM's model runners, which takes a step's images, videos and audio clips, to us.

There are two runners: the current one has an EncoderRunner, and the old GPUModelRunner encodes by itself.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any, Protocol

import torch

from ...context import scoped
from ...encoder.overrides import Override, overridden
from ...patching.edits import Edits
from ...patching.modules import source_path

Item = tuple[str, Any]  # a modality, and vLLM's inputs for one item of it
Encode = Callable[[list[Item]], list[torch.Tensor]]  # returns one tensor for each item

PREPARE, ENCODE = "prepare_mm_inputs", "execute_mm_encoder"
ON_GPU, ON_CPU = "vllm.v1.worker.gpu.mm.encoder_runner", "vllm.v1.worker.cpu.encoder_runner"
OLD_RUNNER = "vllm.v1.worker.gpu_model_runner"
BATCH, OLD_ENCODE, OLD_PROFILE = "group_and_batch_mm_kwargs", "_execute_mm_encoder", "profile_run"
ROUTED, ENCLOSED = "_vlm_tp_routed", "_vlm_tp_enclosed"
_is_postponing: ContextVar[bool] = ContextVar("inside the old runner's encoder call", default=False)


class Encoder(Protocol):
    """What takes over a model's encoder calls."""

    def warm_up(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]: ...

    def execute(self, items: list[Item], encode: Encode, device: torch.device) -> list[torch.Tensor]: ...


FindEncoder = Callable[[Any], "Encoder | None"]  # takes a model


def exists() -> bool:
    return source_path(ON_GPU) is not None


def is_the_only_one() -> bool:
    """Return whether every engine of this release has an EncoderRunner, without importing anything."""
    return exists() and source_path(OLD_RUNNER) is None


def _classes() -> list[Any]:
    from vllm.platforms import current_platform

    homes = [ON_GPU, ON_CPU] if current_platform.is_cpu() else [ON_GPU]
    return [getattr(import_module(home), "EncoderRunner", None) for home in homes if source_path(home)]


def obstacle() -> str | None:
    """Return why this release's encoder calls can't be routed, if they can't."""
    for runner_class in _classes():
        if not (hasattr(runner_class, PREPARE) and hasattr(runner_class, ENCODE)):
            return f"this vLLM has no EncoderRunner with {PREPARE} and {ENCODE}"
        if list(inspect.signature(getattr(runner_class, ENCODE)).parameters) != ["self", "mm_kwargs"]:
            return f"this vLLM's {ENCODE} takes other arguments"
    if source_path(OLD_RUNNER):
        module = import_module(OLD_RUNNER)
        if not (hasattr(module, BATCH) and {OLD_ENCODE, OLD_PROFILE} <= set(vars(module.GPUModelRunner))):
            return "this vLLM's model runner has no encoder call that takes a list of items"
    return None


def route(edits: Edits, find: FindEncoder) -> None:
    """Wrap the runners, once. Models for which `find` returns None keep stock's way."""
    for runner_class in _classes():
        if ROUTED not in vars(runner_class):
            edits.set(runner_class, ROUTED, None)
            edits.wrap(runner_class, PREPARE, partial(_prepare, find))
            edits.wrap(runner_class, ENCODE, partial(_encode, find))
    module = import_module(OLD_RUNNER) if source_path(OLD_RUNNER) else None
    if module and ROUTED not in vars(module):
        batch = getattr(module, BATCH)
        edits.set(module, ROUTED, None)
        edits.set(module, BATCH, partial(_batch_or_postpone, batch))
        edits.wrap(module.GPUModelRunner, OLD_ENCODE, partial(_old_runner_step, find, batch))
        edits.wrap(module.GPUModelRunner, OLD_PROFILE, partial(_old_runner_call, find, batch, "warm_up"))


def enclose(edits: Edits, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each call of an EncoderRunner in `context`. vLLM's encoder graphs replay there without the model's method."""

    def encode(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(runner, *args, **kwargs)

    for runner_class in _classes():
        if hasattr(runner_class, ENCODE) and ENCLOSED not in vars(runner_class):
            edits.set(runner_class, ENCLOSED, None)
            edits.wrap(runner_class, ENCODE, encode)


def model_method(model: Any) -> str | None:
    """Return the name of the method by which a runner calls `model`'s encoder, if it has one."""
    return next((name for name in ("embed_multimodal", "get_multimodal_embeddings") if hasattr(model, name)), None)


class _Scheduled(list[Item]):
    """The items of real requests. Those of vLLM's profiling run don't pass through `prepare_mm_inputs`."""


def _prepare(find: FindEncoder, original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    hashes, items = original(runner, *args, **kwargs)
    return hashes, _Scheduled(items) if items and find(runner.model) else items


def _encode(find: FindEncoder, original: Callable[..., Any], runner: Any, mm_kwargs: list[Item]) -> Any:
    encoder = find(runner.model)
    if encoder is None or not mm_kwargs:
        return original(runner, mm_kwargs)
    run = encoder.execute if isinstance(mm_kwargs, _Scheduled) else encoder.warm_up
    with torch.inference_mode():
        return run(mm_kwargs, partial(original, runner), runner.device)


# The old runner batches the items into tensors and then calls the model, with no method in between that takes items.
# So while it encodes, its batcher returns the items unbatched, and the model's method batches what this rank gets.


def _batch_or_postpone(batch: Callable[..., Any], items: list[Item], **options: Any) -> Iterator[Any]:
    if not _is_postponing.get():
        yield from batch(items, **options)
        return
    for modality, run in itertools.groupby(items, key=lambda item: item[0]):
        unbatched = list(run)
        yield modality, len(unbatched), {"items": unbatched, "options": options}


def _old_runner_step(
    find: FindEncoder, batch: Callable[..., Any], original: Callable[..., Any], runner: Any, scheduler_output: Any
) -> Any:
    if not scheduler_output.scheduled_encoder_inputs:
        return original(runner, scheduler_output)
    return _old_runner_call(find, batch, "execute", original, runner, scheduler_output)


def _old_runner_call(
    find: FindEncoder, batch: Callable[..., Any], method: str, original: Callable[..., Any], runner: Any, *args: Any
) -> Any:
    """Run the runner's `original` with batching postponed, so that the Encoder's `method` gets the items."""
    encoder = find(runner.model)
    if encoder is None:
        return original(runner, *args)
    model = runner.get_model()
    stock = model.embed_multimodal

    def embed_postponed(items: list[Item], options: dict[str, Any]) -> list[torch.Tensor]:
        def encode(some: list[Item]) -> list[torch.Tensor]:
            return [output for *_, inputs in batch(some, **options) for output in stock(**inputs)]

        return list(getattr(encoder, method)(items, encode, runner.device))

    with scoped(_is_postponing, True):
        with overridden([Override(model, "embed_multimodal", embed_postponed)]):
            return original(runner, *args)
