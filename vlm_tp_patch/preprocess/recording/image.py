"""A Pillow image without pixels. Pillow's Python code runs on it as ever; only the C core underneath is replaced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from PIL import Image

from .. import graph
from ..graph import Node, Unrecordable
from ..replay.resize_weights import PILLOW
from .tensor import Deferred, Pixels


class _NoAccess:
    def __getitem__(self, *_: Any) -> NoReturn:
        raise Unrecordable("it reads or sets a pixel")

    __setitem__ = __getitem__


class Core:
    """The pixels of an RGB image, as a node (height, width, 3)."""

    mode, bands, readonly = "RGB", 3, 0

    def __init__(self, node: Node, pixels: Pixels) -> None:
        self.node, self.pixels, self.size = node, pixels, (node.shape[1], node.shape[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"it uses Pillow's {name} on pixels")

    def pixel_access(self, *_: Any) -> _NoAccess:
        return _NoAccess()

    def copy(self) -> Core:
        return Core(self.node, self.pixels)

    def resize(self, size: Sequence[int], resample: int, box: Sequence[float]) -> Core:
        if tuple(box) != (0, 0, *self.size) or not all(type(side) is int and side > 0 for side in size):
            raise Unrecordable("it resizes a part of an image")
        kernel = Image.Resampling(resample).name.lower()
        return Core(graph.resize(self.node, size[1], size[0], PILLOW, kernel), self.pixels)

    def crop(self, box: Sequence[int]) -> Core:
        return Core(graph.read(self.node, self._views(box)), self.pixels)

    def paste(self, other: Any, box: Sequence[int], mask: Any = None) -> None:
        if not isinstance(other, Core) or mask is not None or other.size != (box[2] - box[0], box[3] - box[1]):
            raise Unrecordable("it pastes with a mask, or what is no recorded image")
        self.node = graph.write(self.node, self._views(box), other.node)

    def _views(self, box: Sequence[int]) -> list[graph.View]:
        left, top, right, bottom = box
        is_inside = 0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]
        if not (is_inside and all(type(each) is int for each in box)):
            raise Unrecordable("it reaches past an image's edge")
        return [("narrow", 0, top, bottom), ("narrow", 1, left, right)]


def deferred_image(node: Node, pixels: Pixels) -> Image.Image:
    return Image.Image()._new(Core(node, pixels))  # type: ignore[arg-type]


def core_of(image: Any) -> Core | None:
    held = vars(image).values() if isinstance(image, Image.Image) else ()
    return next((each for each in held if isinstance(each, Core)), None)


def as_tensor(core: Core) -> Deferred:
    """Return what `torch.from_numpy(np.array(image))` stands for."""
    return Deferred.of(core.node, core.pixels)


def defer_canvas(canvas: Image.Image, pixels: Pixels) -> None:
    """Replace the pixels of an image of one colour, so that a recorded image can be pasted onto it."""
    extrema: Any = canvas.getextrema()
    if canvas.mode != "RGB" or any(low != high for low, high in extrema):
        raise Unrecordable("it pastes onto another image")
    colour = graph.constant(torch.tensor([low for low, _ in extrema], dtype=torch.uint8))
    canvas.im = Core(graph.expand(colour, (canvas.height, canvas.width, 3)), pixels)  # type: ignore[assignment]
