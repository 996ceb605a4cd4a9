"""Finds the kinds of item that a model's processor can be recorded for, by comparing with stock on noise."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from PIL import Image
from vllm.multimodal.inputs import MultiModalKwargsItems

from ...context import scoped
from ...preprocess import pillow
from ...preprocess.replay.validation import same_bits
from ...telemetry.records import summary_of
from ..compat import processing
from .recorder import Recorder, active
from .stand_ins import ARRAY_VIDEO, PILLOW_IMAGE, TENSOR_IMAGE, TENSOR_VIDEO

IMAGE_SHAPES, VIDEO_SHAPE = ((467, 701, 3), (211, 97, 3)), (4, 117, 171, 3)


def check(processor: Any, room: int) -> tuple[dict[str, bool], dict[str, str]]:
    """Return the kinds that give stock's outputs, with whether they need the dummy text; and the others' reasons."""
    kinds, reasons = {}, {}
    for kind, modality, items in _samples(processor.info.allowed_mm_limits):
        try:
            wanted = items_of(processor, modality, items)
        except Exception as error:
            reasons[kind] = f"it refuses our sample with {summary_of(error)[:200]}"
            continue
        for needs_text in False, True:
            recorder = Recorder(processor, room, {kind: needs_text}, is_a_check=True)
            if not (reason := _mismatch(recorder, modality, items, wanted)):
                kinds[kind] = needs_text
                break
        else:
            reasons[kind] = reason
    return kinds, reasons


def _samples(limits: Mapping[str, int]) -> Iterator[tuple[str, str, list[Any]]]:
    if images := [pillow.noise(*shape) for shape in IMAGE_SHAPES[: limits.get("image", 0)]]:
        yield PILLOW_IMAGE, "image", list(map(Image.fromarray, images))
        yield TENSOR_IMAGE, "image", [torch.from_numpy(images[0]).permute(2, 0, 1)]
    if limits.get("video"):
        frames = pillow.noise(*VIDEO_SHAPE)
        facts = {"fps": 2.0, "duration": len(frames) / 2, "total_num_frames": len(frames), "video_backend": "opencv"}
        facts.update(frames_indices=list(range(len(frames))), do_sample_frames=False)
        yield ARRAY_VIDEO, "video", [(frames, facts)]
        yield TENSOR_VIDEO, "video", [(torch.from_numpy(frames), dict(facts))]


def items_of(processor: Any, modality: str, items: list[Any]) -> Any:
    """Return the items for the engine. The prompt's placeholders follow from them, and from the real images."""
    tensors = getattr(processor, processing.MAIN)(processor.info.parse_mm_data({modality: items}, validate=False), {})
    return MultiModalKwargsItems.from_hf_inputs(tensors, processor._get_mm_fields_config(tensors, {}))


def _mismatch(recorder: Recorder, modality: str, items: list[Any], wanted: Any) -> str:
    try:
        with scoped(active, recorder):
            found = items_of(recorder.processor, modality, items)
    except Exception as error:
        return f"it raised {summary_of(error)[:200]}"
    if not recorder.has_recorded:
        return recorder.why_not or "it does not call vLLM's usual method"
    return "" if is_same(found, wanted) else "the recording does not give stock's outputs"


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor):
        return isinstance(b, torch.Tensor) and same_bits(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(is_same, a, b))
    if dataclasses.is_dataclass(a):
        return all(is_same(getattr(a, field.name), getattr(b, field.name)) for field in dataclasses.fields(a))
    return bool(a == b)
