"""The patch `decode-once`: a file that has been decoded before is decoded again only if the cache lacks its tensors.

For a known file, vLLM gets media that decode on first use, and its hasher gets what it read the first time.
Unknown bytes, or other options, take stock's way, and so errors and limits are stock's. So does a file that is no part
of a chat request, and so has no budget for decoded bytes: the caller of `fetch_image` may keep or change what it gets.
"""

from __future__ import annotations

import asyncio
import copy
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from ...patching.edits import Edits, need
from ...telemetry import events, shortcuts
from ...telemetry.log import log
from ...telemetry.records import TookShortcut
from ..compat import processing
from .thread_count import is_switched_on

MAX_BYTES, ENTRY_BYTES = 128 << 20, 4 << 10


class Known(NamedTuple):
    hashed: list[bytes | None]  # what vLLM's hasher reads; None is the file. It reads a video's frames if they are less
    io_config: Any
    metadata: Any  # of a video. Some loaders put the file there
    charges: list[int]  # to the request's budget for decoded bytes

    @property
    def nbytes(self) -> int:
        return ENTRY_BYTES + sum(map(len, filter(None, self.hashed))) + len(pickle.dumps(self.metadata))


class _Charges(list[int]):
    """Stands for a request's budget, and notes what is charged to it."""

    def __init__(self, budget: Any) -> None:
        self._budget = budget

    def charge(self, nbytes: int) -> None:
        self._budget.charge(nbytes)
        self.append(nbytes)


def _is_in_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _options(io: Any) -> str:
    own = {name: _options(value) if name == "image_io" else value for name, value in vars(io).items()}
    limits = os.environ.get("VLLM_MAX_IMAGE_PIXELS"), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return repr([type(io), {**own, "decoded_budget": None, "video_loader": None}, limits])


def _with_budget(io: Any, budget: Any) -> Any:
    own = copy.copy(io)
    if hasattr(io, "image_io"):
        own.image_io = _with_budget(io.image_io, budget)
    else:
        own.decoded_budget = budget
    return own


def apply(module: ModuleType, edits: Edits) -> None:
    processing.require_items_alone()
    from blake3 import blake3
    from cachetools import LRUCache
    from vllm.multimodal import hasher, media, parse
    from vllm.multimodal.media.connector import global_thread_pool
    from vllm.multimodal.processing import BaseMultiModalProcessor

    known: LRUCache[Any, Known] = LRUCache(MAX_BYTES, lambda each: each.nbytes)
    lock, is_futile = threading.Lock(), threading.Event()

    def give_up(reason: str) -> None:
        if not is_futile.is_set():
            is_futile.set()
            log().info("a file is decoded each time that it comes, because %s", reason)

    class Undecoded(media.MediaWithBytes):
        """It keeps the dataclass's constructor, which `dataclasses.replace` calls."""

        @classmethod
        def of(cls, data: bytes, facts: Known, decode: Callable[[], Any]) -> Undecoded:
            self = cls.__new__(cls)
            self.original_bytes, self.io_config = data, copy.deepcopy(facts.io_config)
            self.facts, self.decode = facts, decode
            return self

        def __getattr__(self, name: str) -> Any:
            if name != "media":
                return getattr(self.media, name)
            if _is_in_event_loop():
                give_up("this model asks for the pixels in the event loop, where decoding holds up all requests")
            self.media: Any = self.decode()
            return self.media

        def __reduce__(self) -> Any:
            return media.MediaWithBytes, (self.media, self.original_bytes, self.io_config)

    def is_undecoded(value: Any) -> bool:
        return type(value) is Undecoded and "media" not in vars(value)

    def load_bytes(original: Callable[..., Any], io: Any, data: bytes) -> Any:
        key = facts = budget = None
        with edits.fall_back_on_error():
            is_vllms = all(type(each).__module__.startswith("vllm.") for each in (io, getattr(io, "video_loader", io)))
            budget = getattr(io, "image_io", io).decoded_budget if is_vllms else None
            if budget is not None and type(data) is bytes and is_switched_on() and not is_futile.is_set():
                key = _options(io), blake3(data).digest()
                with lock:
                    facts = known.get(key)
        if key is None or budget is None:
            return original(io, data)
        if facts is None:
            charges = _Charges(budget)
            result = original(_with_budget(io, charges), data)
            with edits.fall_back_on_error():
                remember(key, result, list(charges))
            return result
        for nbytes in facts.charges:
            budget.charge(nbytes)
        events.publish(TookShortcut(shortcuts.KNOWN_FILE))
        return Undecoded.of(data, facts, lambda: original(_with_budget(io, None), data).media)

    def remember(key: Any, result: Any, charges: list[int]) -> None:
        pixels, metadata = result.media if type(result.media) is tuple else (result.media, None)
        if str(getattr(pixels, "device", "cpu")) != "cpu":
            return
        data = result.original_bytes
        chunks = list(hasher.MultiModalHasher.serialize_item(media.MediaWithBytes(pixels, data, result.io_config)))
        if sum(memoryview(each).nbytes for each in chunks if each is not data) <= MAX_BYTES // 2:
            hashed = [None if each is data else bytes(each) for each in chunks]
            facts = Known(hashed, *copy.deepcopy((result.io_config, metadata)), charges)
            with lock, suppress(ValueError):  # it is larger than the table
                known[key] = facts

    def serialize_item(original: Callable[..., Any], cls: type, value: Any) -> Any:
        if not is_undecoded(value):
            return original(cls, value)
        return [value.original_bytes if each is None else each for each in value.facts.hashed]

    def split_video(original: Callable[..., Any], parser: Any, video: Any) -> Any:
        if not is_undecoded(video) or video.facts.metadata is None:
            return original(parser, video)
        frames = Undecoded.of(video.original_bytes, video.facts._replace(metadata=None), lambda: video.media[0])
        return frames, copy.deepcopy(video.facts.metadata)

    def decode_together(items: Iterable[Any]) -> bool:
        """Decode on vLLM's media threads, as it would have. Return whether any item needs that."""
        needed = list(filter(is_undecoded, (each[0] if type(each) is tuple else each for each in items)))
        if len(needed) > 1:
            list(global_thread_pool.map(lambda each: each.media, needed))
        return bool(needed)

    def find_missing(
        original: Callable[..., Any], processor: Any, cache: Any, mm_data_items: Any, mm_hashes: Any
    ) -> Any:
        with edits.fall_back_on_error():
            pairs = (pair for kind, hashes in mm_hashes.items() for pair in zip(_raw(mm_data_items[kind]), hashes))
            decode_together(item for item, mm_hash in pairs if not cache.is_cached_item(mm_hash))
        return original(processor, cache, mm_data_items, mm_hashes)

    def without_cache(original: Callable[..., Any], processor: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with edits.fall_back_on_error():
            items = [item for items in inputs.mm_data_items.values() for item in _raw(items)]
            if decode_together(items) and inputs.cache is None:
                give_up("there is no processor cache")
        return original(processor, inputs, *args, **kwargs)

    def validate_uuids(original: Callable[..., Any], renderer: Any, mm_data: Any, items: Any, uuids: Any) -> Any:
        """It only counts the items, and looks for those that are None."""
        return original(renderer, mm_data, {kind: _raw(each) or each for kind, each in items.items()}, uuids)

    edits.wrap(need(module, "BaseRenderer"), "_validate_mm_uuids", validate_uuids)
    for io_class in need(media, "ImageMediaIO"), need(media, "VideoMediaIO"):
        edits.wrap(io_class, "load_bytes", load_bytes)
    edits.wrap(hasher.MultiModalHasher, "serialize_item", serialize_item)
    edits.wrap(parse.MultiModalDataParser, "_get_video_with_metadata", split_video)
    edits.wrap(BaseMultiModalProcessor, "_get_cache_missing_items", find_missing)
    edits.wrap(BaseMultiModalProcessor, "_apply_hf_processor", without_cache)


def _raw(items: Any) -> Sequence[Any]:
    """Return one modality's items as they were parsed. Indexing `items` would decode them."""
    return items.data if type(items.data) is list else ()
