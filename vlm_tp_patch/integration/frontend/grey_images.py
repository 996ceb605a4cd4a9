"""The patch `16-bit-grey`: such an image is scaled to 8 bits before vLLM converts or hashes it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from PIL import Image

from ...patching.edits import Edits
from ...preprocess.bit_depth import to_8_bits

IMAGES, CONVERT = "vllm.multimodal.image", "convert_image_mode"
OLD_DECODERS = IMAGES, "vllm.multimodal.utils"  # before 0.9 they call Pillow's `open` and `convert` themselves
PARSERS = "_parse_image_data", "_parse_video_data"  # of what a caller of `LLM` passes


def apply(module: ModuleType, edits: Edits) -> None:
    def scaled(data: Any) -> Any:
        """Return `data` with its Pillow images scaled. They may be in lists, as items or as a video's frames."""
        if type(data) in (list, tuple):
            return type(data)(map(scaled, data))
        if isinstance(data, Image.Image) and data.mode.startswith("I"):
            data.load()  # a broken file is no error of ours
            with edits.fall_back_on_error():
                return to_8_bits(data)
        return data

    def convert(original: Callable[..., Any], image: Any, to_mode: str, *args: Any, **kwargs: Any) -> Any:
        keeps_the_depth = str(to_mode).startswith(("I", "F"))
        return original(image if keeps_the_depth else scaled(image), to_mode, *args, **kwargs)

    def parse(original: Callable[..., Any], parser: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        return original(parser, scaled(data), *args, **kwargs)

    class ScalingPillow(wrapt.ObjectProxy):
        def open(self, *args: Any, **kwargs: Any) -> Any:
            return scaled(Image.open(*args, **kwargs))

    if hasattr(sys.modules[IMAGES], CONVERT):
        edits.wrap(sys.modules[IMAGES], CONVERT, convert)
    else:
        for home in (sys.modules[name] for name in OLD_DECODERS if name in sys.modules):
            edits.set(home, "Image", ScalingPillow(Image))
    if parser_class := getattr(module, "MultiModalDataParser", None):
        for name in PARSERS:
            edits.wrap(parser_class, name, parse)
