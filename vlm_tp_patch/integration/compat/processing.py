"""Finds where vLLM preprocesses a request's images, and how many processes run beside that."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from PIL import Image
from transformers.image_processing_utils import BaseImageProcessor

from ...patching.edits import need
from .introspection import lookup

KINDS = ("image", "images", "video", "videos")
OMP_IS_VLLMS = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"


def processor_methods(module: ModuleType) -> list[tuple[type, str]]:
    """Return the methods to wrap. `apply` also hashes and batches; models that replace it still call the context."""
    return [
        (need(module, "BaseMultiModalProcessor"), "apply"),
        (need(module, "InputProcessingContext"), "call_hf_processor"),
    ]


def pixel_methods(module: ModuleType) -> list[tuple[Any, str]]:
    """Return Hugging Face's image and video processors and vLLM's cast of their results, where they exist."""
    video = getattr(sys.modules.get("transformers.video_processing_utils"), "BaseVideoProcessor", None)
    methods = [
        (BaseImageProcessor, "__call__"),
        (video, "__call__"),
        (module.InputProcessingContext, "_postprocess_output"),
    ]
    return [(holder, method) for holder, method in methods if holder and method in vars(holder)]


def has_vllms_processor(*arguments: Any) -> bool:
    """Return whether an argument is one of vLLM's processors, which join tiles outside the `pixel_methods`."""
    return any(type(argument).__module__.startswith("vllm.transformers_utils.processors.") for argument in arguments)


def decoding_functions() -> list[tuple[Any, str]]:
    """Return the function in which the server applies a new image's EXIF orientation, and drops the original."""
    home, name = sys.modules.get("vllm.multimodal.media.image"), "normalize_image"
    return [(home, name)] if hasattr(home, name) else []


def pixels(*arguments: Any) -> int:
    """Count the pixels of the images and videos among the arguments of one of the `processor_methods`."""
    by_kind = (getattr(argument, "mm_data_items", argument) for argument in arguments)
    mappings = (items for items in by_kind if isinstance(items, Mapping))
    return sum(_pixels(items[kind]) for items in mappings for kind in KINDS if kind in items)


def _pixels(value: Any) -> int:
    value = getattr(value, "media", value)  # later releases keep the file's bytes beside it
    if isinstance(value, Image.Image):
        return value.width * value.height
    if hasattr(value, "shape"):
        return int(math.prod(value.shape)) // 3
    if isinstance(value, (list, tuple)):
        return sum(map(_pixels, value))
    return _pixels(value.data) if hasattr(value, "modality") and hasattr(value, "data") else 0


def processes(config: Any) -> tuple[int, int]:
    """Count this node's engine processes and its API servers. With one worker, the engine core is that worker."""
    workers = lookup(config, "parallel_config.world_size") or 1
    engines = lookup(config, "parallel_config.data_parallel_size_local") or 1
    return engines * (workers + (workers > 1)), lookup(config, "parallel_config._api_process_count") or 1
