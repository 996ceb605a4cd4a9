"""Prepares and encodes a sample image, for where vLLM has none to give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .encoder_runner import BATCH, Item


def is_possible() -> bool:
    from vllm.multimodal import utils

    return hasattr(utils, BATCH)


def item_of(model_config: Any, image: Any) -> Item:
    from vllm.multimodal import MULTIMODAL_REGISTRY

    processor = MULTIMODAL_REGISTRY.create_processor(model_config)
    prompt = processor.info.get_tokenizer().encode(processor.dummy_inputs.get_dummy_text({"image": 1}))
    (item,) = processor(prompt, processor.info.parse_mm_data({"image": [image]}))["mm_kwargs"]["image"]
    return "image", item


def encode(model: Any, items: Sequence[Item], device: torch.device) -> list[torch.Tensor]:
    """Batch and encode `items` as a model runner does."""
    from vllm.multimodal import utils

    batches = getattr(utils, BATCH)(items, device=device)
    return [output for *_, inputs in batches for output in model.embed_multimodal(**inputs)]
