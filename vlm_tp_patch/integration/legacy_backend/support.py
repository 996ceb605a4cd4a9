"""Checks at start-up that the added backend can serve a Hugging Face model."""

from __future__ import annotations

import inspect
from typing import Any

import transformers
from packaging.version import Version

OLDEST_TRANSFORMERS = "4.53"


def refusal(config: Any, missing: str) -> ValueError:
    return ValueError(f"vlm_tp_patch can't serve {config.model_type} on this vLLM's Transformers backend: {missing}")


def image_token_id(config: Any) -> Any:
    return getattr(config, "image_token_id", getattr(config, "image_token_index", None))


def generator_class(config: Any) -> Any:
    """Return the Transformers class that saved this config's checkpoints."""
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]


def check(config: Any) -> None:
    if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        raise refusal(
            config, f"it needs transformers {OLDEST_TRANSFORMERS}, and {transformers.__version__} is installed"
        )
    mappings = transformers.MODEL_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if any(type(config) not in mapping for mapping in mappings):
        raise refusal(config, "transformers has no image-text-to-text model for this config")
    model = transformers.MODEL_MAPPING[type(config)]
    takes = inspect.signature(model.forward).parameters
    if "cross_attention_mask" in takes:
        raise refusal(config, "it needs cross-attention to the image")
    if "token_type_ids" in takes:
        raise refusal(config, "it needs bidirectional attention among image tokens")
    if hasattr(model, "get_rope_index"):
        raise refusal(config, "it needs multimodal rotary positions (M-RoPE)")
    if not hasattr(model, "get_image_features"):
        raise refusal(config, f"{model.__name__} has no get_image_features")
    if image_token_id(config) is None:
        raise refusal(config, "its config has no image_token_id")
    text = transformers.MODEL_MAPPING.get(type(config.get_text_config()), None)
    if text is None or text is model or not text.is_backend_compatible():
        raise refusal(config, "its language model does not support vLLM's attention")
