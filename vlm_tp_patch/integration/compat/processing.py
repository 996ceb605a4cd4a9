"""Finds where vLLM preprocesses a request's images, and how many processes run beside that."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from PIL import Image

from ...patching.edits import need
from ...patching.patch import Absent
from .introspection import lookup

KINDS = ("image", "images", "video", "videos")
OMP_IS_VLLMS = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"
MAIN = "_apply_hf_processor_main"  # takes the items that the cache lacks, and returns their tensors
UNDECODED_PIXELS = 1 << 20  # a guess


def processor_methods(module: ModuleType) -> list[tuple[type, str]]:
    """Return the methods to wrap. `apply` also hashes and batches; models that replace it still call the context."""
    return [
        (need(module, "BaseMultiModalProcessor"), "apply"),
        (need(module, "InputProcessingContext"), "call_hf_processor"),
    ]


def require_items_alone() -> None:
    """Raise Absent for a release whose processors get the prompt along with the items."""
    from vllm.multimodal.processing import BaseMultiModalProcessor

    if not has_usual_main(BaseMultiModalProcessor):
        raise Absent("this vLLM preprocesses images together with the prompt")


def has_usual_main(processor_class: type) -> bool:
    method = getattr(processor_class, MAIN, None)
    return bool(method and list(inspect.signature(method).parameters) == ["self", "mm_items", "hf_kwargs"])


def apply(processor: Any, tokens: Sequence[int], mm_data: Any, given: Mapping[str, Any], cache: Any) -> None:
    """Run `processor` as the renderer's `_process_multimodal` does with the arguments `given`, but with `cache`."""
    from vllm.multimodal.parse import parse_mm_uuids
    from vllm.multimodal.processing import ProcessorInputs, TimingContext

    inputs = ProcessorInputs(
        list(tokens),
        processor.info.parse_mm_data(mm_data),
        parse_mm_uuids(given.get("mm_uuids")),
        hf_processor_mm_kwargs=given.get("mm_processor_kwargs") or {},
        media_io_kwargs=given.get("media_io_kwargs") or {},
        cache=cache,
    )
    processor.apply(inputs, TimingContext(enabled=False))


def hashed_parts(value: Any) -> list[Any]:
    """Return all that the hashes of a `ProcessorInputs` depend on, or nothing for any other value."""
    names = "mm_data_items", "mm_uuid_items", "hf_processor_mm_kwargs", "media_io_kwargs"
    return [getattr(value, name) for name in names] if type(value).__name__ == "ProcessorInputs" else []


def contents(value: Any) -> Iterable[Any]:
    """Return what a container of a request's items holds, before or after parsing. Any other value holds nothing."""
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return value.values()
    own = getattr(value, "__dict__", {})
    return [own["data"]] if "modality" in own and "data" in own else hashed_parts(value)


def uuids(prompt: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """Return the uuids of the items that a prompt brings, and of those that it expects to be cached."""
    brought, expected = set[str](), set[str]()
    for modality, given in (prompt.get("multi_modal_uuids") or {}).items():
        items = (prompt.get("multi_modal_data") or {}).get(modality)
        each_item = items if isinstance(items, list) else itertools.repeat(items)
        for uuid, item in zip(given if isinstance(given, (list, tuple)) else [given], each_item):
            if isinstance(uuid, str):
                (expected if item is None else brought).add(uuid)
    return brought, expected


def is_pooled(tokenizer: Any) -> bool:
    """Return whether the tokenizer's class is the one that vLLM has made to lend out copies of it."""
    return any(base.__name__ == "ThreadSafeHFTokenizerMixin" for base in type(tokenizer).__bases__)


def omp_threads() -> int:
    """Return OMP_NUM_THREADS, or 0 if that is no number."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else 0


def torch_threads() -> int:
    """Return how many threads vLLM gives torch in a processor."""
    return omp_threads() or 1


def why_foreign(processor: Any) -> str:
    """Return why a processor may keep state, or may not run on stand-ins. An empty string means neither."""
    try:
        own = processor.info.get_hf_processor()
    except Exception:
        return "the model has no processor that can be examined"
    parts = [processor, own, *filter(None, (getattr(own, f"{kind}_processor", None) for kind in ("image", "video")))]
    for kind in map(type, parts):
        if kind.__module__.partition(".")[0] not in ("vllm", "transformers", "mistral_common"):
            return f"{kind.__name__} is remote code or a plugin"
        if _holds_compiled(kind):
            return f"{kind.__name__} uses torch.compile"
    return ""


@functools.cache
def _holds_compiled(kind: type) -> bool:
    homes = [home for base in kind.__mro__ for home in (base, sys.modules.get(base.__module__)) if home]
    marks = (vars(own) for home in homes for own in list(vars(home).values()) if type(own) is FunctionType)
    return any("_torchdynamo_orig_callable" in own and not own.get("_torchdynamo_disable") for own in marks)


def pixels(*arguments: Any) -> int:
    """Count the pixels of the images and videos among the arguments of one of the `processor_methods`."""
    by_kind = (getattr(argument, "mm_data_items", argument) for argument in arguments)
    mappings = (items for items in by_kind if isinstance(items, Mapping))
    return sum(_pixels(items[kind]) for items in mappings for kind in KINDS if kind in items)


def _pixels(value: Any) -> int:
    if "original_bytes" in (held := getattr(value, "__dict__", ())):  # later releases keep the file beside the pixels
        return _pixels(vars(value)["media"]) if "media" in held else UNDECODED_PIXELS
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
