"""Prepares and encodes sample images and videos, for where vLLM has none to give."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch

from .encoder_runner import BATCH, Item

ASPECTS = 1.0, 1.31, 0.77, 1.73  # width over height
VIDEO = {"num_frames": 4, "width": 200, "height": 150}


def is_possible() -> bool:
    from vllm.multimodal import utils

    return hasattr(utils, BATCH)


class Processor:
    """The model's processor. Its samples are the same on all ranks."""

    def __init__(self, model_config: Any) -> None:
        from vllm.multimodal import MULTIMODAL_REGISTRY

        self._processor, self._config = MULTIMODAL_REGISTRY.create_processor(model_config), model_config

    def takes(self, modality: str) -> bool:
        is_supported = modality in self._processor.info.get_supported_mm_limits()
        return is_supported and bool(self._config.multimodal_config.get_limit_per_prompt(modality))

    def item(self, modality: str, data: Any) -> Item:
        processor = self._processor
        prompt = processor.info.get_tokenizer().encode(processor.dummy_inputs.get_dummy_text({modality: 1}))
        (item,) = processor(prompt, processor.info.parse_mm_data({modality: [data]}))["mm_kwargs"][modality]
        return modality, item

    def image(self, pixels: float, seed: int = 0) -> Item:
        """Return an image of smooth noise with about so many pixels, and odd sides."""
        from PIL import Image

        aspect = ASPECTS[seed % len(ASPECTS)]
        size = int((pixels * aspect) ** 0.5) | 1, int((pixels / aspect) ** 0.5) | 1
        coarse = Image.frombytes("RGB", (48, 48), random.Random(seed).randbytes(3 * 48 * 48))
        return self.item("image", coarse.resize(size, Image.Resampling.BILINEAR))

    def video(self) -> Item:
        """Return a few frames of noise, with the metadata that the model gives its own dummy video."""
        import numpy as np
        from vllm.config.multimodal import VideoDummyOptions

        options = {"video": VideoDummyOptions(count=1, **VIDEO)}
        dummies = self._processor.dummy_inputs.get_dummy_mm_data(self._config.max_model_len, {"video": 1}, options)
        (video,) = dummies["video"]
        frames, *metadata = video if isinstance(video, tuple) else [video]
        frames = np.random.default_rng(0).integers(256, size=frames.shape, dtype=np.uint8)
        return self.item("video", (frames, *metadata) if metadata else frames)


def item_of(model_config: Any, image: Any) -> Item:
    return Processor(model_config).item("image", image)


def batches(items: Sequence[Item], device: torch.device) -> list[dict[str, Any]]:
    """Batch `items` as a model runner does, into the keyword arguments of the model's encoder."""
    from vllm.multimodal import utils

    return [inputs for *_, inputs in getattr(utils, BATCH)(items, device=device)]


def encode(model: Any, items: Sequence[Item], device: torch.device) -> list[torch.Tensor]:
    return [output for inputs in batches(items, device) for output in model.embed_multimodal(**inputs)]
