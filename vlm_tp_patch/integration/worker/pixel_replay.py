"""The patch `gpu-preprocessing`: a worker replays each item's pixel work on its device, as it batches a step's items.

No activations are alive during a replay, so it may use the peak that vLLM has measured for them and has kept out of the
KV cache. What would not fit, or fails, is computed on the host. No collective depends on which it is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ...encoder import pytree
from ...patching.edits import Edits, need
from ...preprocess.recording.tensor import Deferred
from ...preprocess.replay import device as on_device
from ...preprocess.replay import validation
from ...preprocess.replay.operations import upload
from ...telemetry import events, shortcuts
from ...telemetry.records import LEFT_AS_STOCK, Fallback, TookShortcut
from ..compat import processing
from . import pixel_transport

ITEM_SHARE = 2  # one item's replay may take half of the peak; the other half is for the step's finished items
rooms: dict[torch.device, int] = {}  # the bytes for one replay, on each device that has passed its check


def activation_bytes(device: torch.device) -> int:
    """Return what the profiling run has just held at its peak, above what it keeps. Only a CUDA device replays."""
    if device.type != "cuda" or not torch.version.cuda:
        return 0
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def admit(runner: Any, activations: int) -> None:
    """Check the runner's device, and note its room for the engine to ask for."""
    room, why_not = activations // ITEM_SHARE, ""
    if operation := validation.mismatch(runner.device):
        room, why_not = 0, f"{operation} gives other bits on {runner.device}"
        events.publish(Fallback(pixel_transport.WORKER_PATCH, "the processor", f"its work {LEFT_AS_STOCK}", why_not))
    rooms[runner.device] = room
    vars(runner)[pixel_transport.REPLAY] = room, why_not


def apply(module: ModuleType, edits: Edits) -> None:
    processing.require_items_alone()
    from vllm.multimodal.inputs import BaseMultiModalField

    @edits.fall_back_on_error()
    def after_profiling(runner: Any) -> None:
        is_due = runner.supports_mm_inputs and pixel_transport.REPLAY not in vars(runner)
        if is_due and (activations := activation_bytes(runner.device)):
            admit(runner, activations)

    def reduce_data(original: Callable[..., Any], field: Any, elems: Any, **options: Any) -> Any:
        device: Any = options.get("device")
        given = [each.data for each in elems]
        tensors = pytree.leaves(given) if device is not None else ()
        if not any(isinstance(each, Deferred) for each in tensors):
            return original(field, elems, **options)
        data, room = None, 0 if field.keep_on_cpu else rooms.get(torch.device(device), 0)
        with edits.fall_back_on_error():
            if sum(getattr(each, "nbytes", 0) for each in tensors) <= room:
                data = _replayed(given, torch.device(device), room)
        if data is None:
            data = pytree.map_tensors(_computed, given)
        return original(field, [dataclasses.replace(each, data=own) for each, own in zip(elems, data)], **options)

    pixel_transport.wrap_codecs()
    edits.after(need(module, "GPUModelRunner"), "profile_run", after_profiling)
    edits.wrap(BaseMultiModalField, "reduce_data", reduce_data)


def _computed(x: torch.Tensor) -> torch.Tensor:
    return x.computed() if isinstance(x, Deferred) else x


def _replayed(data: list[Any], device: torch.device, room: int) -> list[Any] | None:
    """Return `data` with all its tensors on `device`, or None if the device's memory has run out."""

    def move(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, Deferred):
            return upload(x, device) if x.is_cpu else x
        if (known := x.inputs()) is None or not on_device.fits(x.node, tuple(known), room):
            return upload(x.computed(), device)
        return on_device.replay(x.node, known, device)

    try:
        moved = pytree.map_tensors(move, data)
    except torch.OutOfMemoryError:
        return None
    events.publish(TookShortcut(shortcuts.GPU_PREPROCESSING))
    return moved
