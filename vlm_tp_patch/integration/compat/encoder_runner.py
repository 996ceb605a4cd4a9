"""Where a model runner encodes each step's images, videos and clips."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from ...encoder.overrides import Override, overridden
from ...patching.edits import Edits
from ...patching.modules import source_path

Item = tuple[str, Any]  # a modality, and vLLM's inputs for one item of it
Encode = Callable[[list[Item]], list[torch.Tensor]]
Find = Callable[[Any], Any]  # a model -> None, or what has `rehearse` and `step` for (items, encode, device)

PREPARE, ENCODE = "prepare_mm_inputs", "execute_mm_encoder"
ON_GPU, ON_CPU = "vllm.v1.worker.gpu.mm.encoder_runner", "vllm.v1.worker.cpu.encoder_runner"
EARLIER_RUNNER = "vllm.v1.worker.gpu_model_runner"  # it encodes by itself
BATCH, EARLIER_ENCODE, EARLIER_PROFILE = "group_and_batch_mm_kwargs", "_execute_mm_encoder", "profile_run"
EARLIEST_GROUP, EARLIEST_INPUTS = "group_mm_inputs_by_modality", "MultiModalKwargs"  # up to 0.10.0
EARLIEST_ON_CPU = "vllm.v1.worker.cpu_model_runner"  # from 0.9.1
ROUTED = "_vlm_tp_routed"


def is_the_only_one() -> bool:
    """Whether every engine of this release has an EncoderRunner. It imports nothing."""
    return source_path(ON_GPU) is not None and source_path(EARLIER_RUNNER) is None


def _classes() -> list[Any]:
    from vllm.platforms import current_platform

    homes = [ON_GPU, ON_CPU] if current_platform.is_cpu() else [ON_GPU]
    return [getattr(import_module(home), "EncoderRunner", None) for home in homes if source_path(home)]


def obstacle() -> str | None:
    if not getattr(import_module("vllm.envs"), "VLLM_USE_V1", True):
        return "the V0 engine encodes them inside the model's forward pass"
    for kind in _classes():
        if not (hasattr(kind, PREPARE) and hasattr(kind, ENCODE)):
            return f"this vLLM has no EncoderRunner with {PREPARE} and {ENCODE}"
        if list(inspect.signature(getattr(kind, ENCODE)).parameters) != ["self", "mm_kwargs"]:
            return f"this vLLM's {ENCODE} takes other arguments"
    if source_path(EARLIER_RUNNER):
        module = import_module(EARLIER_RUNNER)
        batches = hasattr(module, BATCH) if source_path(ON_GPU) else _is_earliest(module)
        if not (batches and {EARLIER_ENCODE, EARLIER_PROFILE} <= set(vars(module.GPUModelRunner))):
            return "this vLLM's model runner has no encoder call that items could be shared at"
    return None


def _is_earliest(module: Any) -> bool:
    """Whether its runner groups the items, and then has their class batch each group, in a release that was tried."""
    batches = hasattr(module, EARLIEST_GROUP) and hasattr(getattr(module, EARLIEST_INPUTS, None), "as_kwargs")
    return batches and source_path(EARLIEST_ON_CPU) is not None


def route(edits: Edits, find: Find) -> None:
    for kind in _classes():
        if ROUTED not in vars(kind):
            edits.set(kind, ROUTED, None)
            edits.wrap(kind, PREPARE, partial(_prepare, find))
            edits.wrap(kind, ENCODE, partial(_encode, find))
    kind = import_module(EARLIER_RUNNER).GPUModelRunner if source_path(EARLIER_RUNNER) else None
    if kind is not None and ROUTED not in vars(kind):
        edits.set(kind, ROUTED, None)
        edits.wrap(kind, EARLIER_ENCODE, partial(_earlier, find, True))
        edits.wrap(kind, EARLIER_PROFILE, partial(_earlier, find, False))


class _Scheduled(list[Item]):
    """The items of real requests."""


def _prepare(find: Find, original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    hashes, items = original(runner, *args, **kwargs)
    return hashes, _Scheduled(items) if items and find(runner.model) else items


def _encode(find: Find, original: Callable[..., Any], runner: Any, mm_kwargs: list[Item]) -> Any:
    sharer = find(runner.model)
    if sharer is None or not mm_kwargs:
        return original(runner, mm_kwargs)
    run = sharer.step if isinstance(mm_kwargs, _Scheduled) else sharer.rehearse
    with torch.inference_mode():
        return run(mm_kwargs, lambda items: original(runner, items), runner.device)


def _earlier(find: Find, is_step: bool, original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """It batches items and hands each batch to the model. Here a batch holds its items, to be batched once dealt."""
    if is_step and not (*args, *kwargs.values())[0].scheduled_encoder_inputs or find(runner.model) is None:
        return original(runner, *args, **kwargs)
    module, model = import_module(EARLIER_RUNNER), runner.get_model()
    run = find(model).step if is_step else find(model).rehearse
    postponing = _postponing_earliest if _is_earliest(module) else _postponing
    with overridden(postponing(module, model, run, runner.device)):
        return original(runner, *args, **kwargs)


def _postponing(module: Any, model: Any, run: Callable[..., Any], device: torch.device) -> list[Override]:
    batch, embed = getattr(module, BATCH), model.embed_multimodal

    def postpone(items: list[Item], **options: Any) -> Iterator[tuple[str, int, dict[str, Any]]]:
        for modality, group in itertools.groupby(items, key=lambda item: item[0]):
            own = list(group)
            yield modality, len(own), {"items": own, "options": options}

    def embed_items(items: list[Item], options: dict[str, Any]) -> list[torch.Tensor]:
        def encode(some: list[Item]) -> list[torch.Tensor]:
            return [output for *_, inputs in batch(some, **options) for output in embed(**inputs)]

        return list(run(items, encode, device))

    return [Override(module, BATCH, postpone), Override(model, "embed_multimodal", embed_items)]


def _postponing_earliest(module: Any, model: Any, run: Callable[..., Any], device: torch.device) -> list[Override]:
    """The runner moves all that a batch holds to the device. So the batch is empty, and its items wait here."""
    stock, embed = getattr(module, EARLIEST_INPUTS), model.get_multimodal_embeddings
    waiting: list[Any] = []

    def postpone(group: list[Any], **options: Any) -> dict[str, Any]:
        waiting.extend([group, options])
        return {}

    def postpone_moving(_: Any, **options: Any) -> dict[str, Any]:
        waiting.append(options)
        return {}

    def embed_items() -> list[torch.Tensor]:
        group, options, moving = waiting
        waiting.clear()

        def encode(some: list[Item]) -> list[torch.Tensor]:
            batch = stock.batch([{name: field.data for name, field in own.items()} for _, own in some], **options)
            return list(embed(**stock.as_kwargs(batch, **moving)))

        fields = [{name: SimpleNamespace(data=data) for name, data in own.items()} for own in group]
        return list(run([(" and ".join(group[0].modalities) or "input", own) for own in fields], encode, device))

    inputs = SimpleNamespace(batch=postpone, as_kwargs=postpone_moving)
    return [Override(module, EARLIEST_INPUTS, inputs), Override(model, "get_multimodal_embeddings", embed_items)]
