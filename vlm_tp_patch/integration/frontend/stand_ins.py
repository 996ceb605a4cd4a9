"""Replaces a request's images and videos by ones without pixels, and leads those through the libraries' conversions."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...patching.edits import Edits, need
from ...preprocess import graph, pillow, pillow_memory
from ...preprocess.recording.image import as_tensor, core_of, defer_canvas, deferred_image
from ...preprocess.recording.tensor import Deferred, DeferredArray, Pixels
from ...preprocess.replay.host import Source

PILLOW_IMAGE, TENSOR_IMAGE = "Pillow images", "images as tensors"
ARRAY_VIDEO, TENSOR_VIDEO = "videos as arrays", "videos as tensors"
ARRAY_KINDS: dict[tuple[str, type, int], str] = {  # by modality, type and dimensions
    ("image", torch.Tensor, 3): TENSOR_IMAGE,
    ("video", np.ndarray, 4): ARRAY_VIDEO,
    ("video", torch.Tensor, 4): TENSOR_VIDEO,
}


class Item(NamedTuple):
    """All that a processor can learn of an image or a video without reading a pixel."""

    kind: str
    shape: tuple[int, ...]  # of the source, whose axes are in the order of memory
    order: tuple[int, ...]  # the permutation from there to what the processor gets
    metadata: list[Any]  # a video's, if it comes in a tuple with that


class Described(NamedTuple):
    items: list[Item]
    sources: list[Source]
    options: Mapping[str, Any]

    def key(self) -> str:
        """Raise TypeError for options that are no plain data."""
        return json.dumps([self.items, self.options], default=_plain)


def describe(mm_items: Mapping[str, Any], options: Mapping[str, Any]) -> Described | None:
    """Return None if there is no item, or one that can't be recorded."""
    found = [_describe(modality, value) for modality, value in _values(mm_items)]
    if not found or not all(found):
        return None
    return Described([each[0] for each in found if each], [each[1] for each in found if each], options)


def _values(mm_items: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for modality, items in mm_items.items():
        is_usual = type(items).__name__ == f"{modality.title()}ProcessorItems"
        yield from ((modality if is_usual else "", value) for value in items.get_all())


def _describe(modality: str, value: Any) -> tuple[Item, Source] | None:
    if modality == "image" and pillow.is_plain(value):
        # A stand-in has no `info`, from which a processor would make an image opaque or turn it.
        is_bare = value.mode == "RGB" and "transparency" not in value.info and pillow_memory.is_upright(value)
        is_loaded = type(value) is Image.Image and all(value.size)
        return (Item(PILLOW_IMAGE, (value.height, value.width, 3), (), []), value) if is_bare and is_loaded else None
    pixels, *metadata = value if modality == "video" and type(value) is tuple else (value,)
    kind = ARRAY_KINDS.get((modality, type(pixels), getattr(pixels, "ndim", 0)))
    if kind is None or pixels.dtype not in (np.uint8, torch.uint8) or str(getattr(pixels, "device", "cpu")) != "cpu":
        return None
    array = np.asarray(pixels)
    in_memory = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    source = array.transpose(in_memory)
    is_dense = source.flags.c_contiguous and source.size
    return (Item(kind, source.shape, graph.inverse(in_memory), metadata), source) if is_dense else None


def _plain(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no plain data")


def replace(mm_items: Any, items: list[Item], pixels: Pixels) -> Any:
    """Return a copy of `mm_items` with stand-ins."""

    def stand_in(index: int, item: Item) -> Any:
        node = graph.source(index, item.shape)
        if item.kind == PILLOW_IMAGE:
            return deferred_image(node, pixels)
        tensor = Deferred.of(node, pixels).permute(item.order)
        return (tensor, *item.metadata) if item.metadata else tensor

    stand_ins, result = map(stand_in, range(len(items)), items), type(mm_items)()
    for modality, real in mm_items.items():
        result[modality] = copy.copy(real)
        result[modality].data = [next(stand_ins) for _ in range(len(real))]
    return result


def wrap_conversions(edits: Edits) -> None:
    """These go through numpy, which can't be recorded. The check at start-up shows that they are still equivalent."""
    from torchvision.transforms import functional
    from transformers import image_processing_backends

    def process_image(original: Callable[..., Any], processor: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if core := core_of(image):
            image, kwargs = as_tensor(core), {**kwargs, "input_data_format": "channels_last"}
        return original(processor, image, *args, **kwargs)

    def pil_to_tensor(original: Callable[..., Any], pic: Any) -> Any:
        return as_tensor(core).permute(2, 0, 1) if (core := core_of(pic)) else original(pic)

    def to_tensor(original: Callable[..., Any], pic: Any) -> Any:
        if not core_of(pic):
            return original(pic)
        return pil_to_tensor(original, pic).contiguous().to(torch.get_default_dtype()) / 255

    def paste(original: Callable[..., Any], canvas: Any, im: Any, *args: Any, **kwargs: Any) -> Any:
        if (core := core_of(im)) and not core_of(canvas):
            defer_canvas(canvas, core.pixels)
        return original(canvas, im, *args, **kwargs)

    def tobytes(original: Callable[..., Any], image: Any, *args: Any, **kwargs: Any) -> Any:
        if core_of(image):
            raise graph.Unrecordable("it reads the pixels as bytes or as a numpy array")
        return original(image, *args, **kwargs)

    def fromarray(original: Callable[..., Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
        is_rgb = isinstance(obj, DeferredArray) and obj.is_rgb and {*args, *kwargs.values()} <= {None, "RGB"}
        return deferred_image(obj.node, obj.pixels) if is_rgb else original(obj, *args, **kwargs)

    edits.wrap(need(image_processing_backends, "TorchvisionBackend"), "process_image", process_image)
    edits.wrap(functional, "pil_to_tensor", pil_to_tensor)
    edits.wrap(functional, "to_tensor", to_tensor)
    edits.wrap(Image.Image, "paste", paste)
    edits.wrap(Image.Image, "tobytes", tobytes)
    edits.wrap(Image, "fromarray", fromarray)
