"""The patch `gpu-preprocessing-client`: a front end whose engine can replay pixel work records that work."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from ...context import scoped
from ...patching.edits import Edits, need
from ...patching.patch import APPLIED
from ...patching.registry import registry
from ...preprocess import pillow_memory
from ...telemetry import events, shortcuts
from ...telemetry.log import log
from ...telemetry.records import LEFT_AS_STOCK, Fallback, TookShortcut
from ..compat import processing
from ..compat.introspection import arguments
from ..worker import pixel_transport
from . import stand_ins
from .recorder import RECORDER, Recorder, active, recorder_of, without_text
from .thread_count import is_switched_on

RENDERER = "_vlm_tp_renderer"


def apply(module: ModuleType, edits: Edits) -> None:
    processing.require_items_alone()
    from vllm.multimodal.inputs import MultiModalKwargsItems
    from vllm.renderers.base import BaseRenderer

    def make_client(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = original(*args, **kwargs)
        with edits.fall_back_on_error():
            renderer = arguments(original, *args, **kwargs).get("renderer")
            if renderer is None or renderer.mm_processor is None or not _is_wanted():
                return client
            if isinstance(client, module.AsyncMPClient):  # it can ask its engines only from the event loop
                vars(client)[RENDERER] = weakref.ref(renderer)
            else:
                engine = getattr(client, "engine_core", None)
                answer = getattr(engine, pixel_transport.RPC)() if engine else client.call_utility(pixel_transport.RPC)
                renderer._mm_executor.submit(start, client, renderer, *answer).result()
        return client

    async def get_supported_tasks(original: Callable[..., Any], client: Any) -> Any:
        """A server asks this before it listens, and `AsyncLLM` before its first request."""
        if (reference := vars(client).pop(RENDERER, None)) and (renderer := reference()):
            with edits.fall_back_on_error():
                answer = await client.call_utility_async(pixel_transport.RPC)
                await asyncio.wrap_future(renderer._mm_executor.submit(start, client, renderer, *answer))
        return await original(client)

    def start(client: Any, renderer: Any, room: int, why_not: str) -> None:
        if recorder := start_recording(renderer.mm_processor, room, why_not, edits):
            pixel_transport.trust(getattr(client, "encoder", None))
            vars(renderer)[RECORDER] = recorder

    def process(original: Callable[..., Any], renderer: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM's render endpoints skip the cache. Their tensors go back to the client."""
        with scoped(active, None if kwargs.get("skip_mm_cache") else recorder_of(renderer)):
            return original(renderer, *args, **kwargs)

    def from_hf_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        items = original(*args, **kwargs)
        if recorder := active.get():
            with edits.fall_back_on_error():  # what is not detached is computed when it is sent
                recorder.detach(items)
        return items

    for name in "make_client", "make_async_mp_client":
        edits.wrap(need(module, "EngineCoreClient"), name, make_client)
    edits.wrap(need(module, "AsyncMPClient"), "get_supported_tasks_async", get_supported_tasks)
    edits.wrap(BaseRenderer, "_process_multimodal", process)
    edits.wrap(MultiModalKwargsItems, "from_hf_inputs", from_hf_inputs)


def _is_wanted() -> bool:
    return is_switched_on() and registry.state(pixel_transport.PATCH) == APPLIED


def start_recording(processor: Any, room: int, why_not: str, edits: Edits) -> Recorder | None:
    """Return a recorder for the kinds of item that pass the check. The workers have `room` bytes for a replay."""
    from vllm.utils.torch_utils import set_default_torch_num_threads

    from . import recording_check

    if not any(processor.info.allowed_mm_limits.get(modality) for modality in ("image", "video")):
        return None
    why_not = (
        why_not or processing.why_foreign(processor) or ("" if pillow_memory.can_export() else "Pillow has changed")
    )
    if why_not:
        log().info("pixels are processed on the CPU, because %s", why_not)
        return None
    _wrap_processor(type(processor), edits)
    with set_default_torch_num_threads():
        kinds, reasons = recording_check.check(processor, room)
    for kind, reason in reasons.items():
        if kind in (stand_ins.PILLOW_IMAGE, stand_ins.ARRAY_VIDEO):  # what a server decodes by default
            events.publish(Fallback(edits.owner, "the processor", f"its work on {kind} {LEFT_AS_STOCK}", reason))
    if kinds:
        log().info("pixels are processed on the GPU, for %s", ", ".join(kinds))
    return Recorder(processor, room, kinds) if kinds else None


def _wrap_processor(processor_class: type, edits: Edits) -> None:
    def main(original: Callable[..., Any], processor: Any, mm_items: Any, hf_kwargs: Any) -> Any:
        recorder, outputs = active.get(), None
        with scoped(active, None):
            if recorder and recorder.processor is processor:
                with nullcontext() if recorder.is_a_check else edits.fall_back_on_error():
                    outputs = recorder.outputs(partial(original, processor), mm_items, hf_kwargs)
            if outputs is None:
                return original(processor, mm_items, hf_kwargs)
        if recorder and not recorder.is_a_check:
            events.publish(TookShortcut(shortcuts.RECORDED_PREPROCESSING))
        return outputs

    def text(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if without_text.get() else original(*args, **kwargs)

    wrapped = {edit.holder for edit in registry.edits() if edit.owner == edits.owner and edit.name == processing.MAIN}
    if not wrapped:
        stand_ins.wrap_conversions(edits)
    if processor_class not in wrapped and processing.has_usual_main(processor_class):
        edits.wrap(processor_class, processing.MAIN, main)
        edits.wrap(processor_class, "_get_hf_mm_text", text)
