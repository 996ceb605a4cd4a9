"""Builds the prompts of `verify --model` from the user's text and files. It runs in a process of the harness."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from .. import images, runners, video_files
from ..answers import Prompt

POOLED_SAMPLES = 16  # outputs from which stock's own rounding error is estimated


class Template:
    """Puts a text and the placeholders for its images and videos into a model's prompt format."""

    def __init__(self, config: Any, video_placeholder: str) -> None:
        from transformers import AutoProcessor

        self.processor: Any = None
        with contextlib.suppress(ValueError, OSError, AttributeError):  # the model has none
            self.processor = AutoProcessor.from_pretrained(config.model, trust_remote_code=config.trust_remote_code)
        self.image_token = str(getattr(self.processor, "image_token", "<image>"))
        self.video_token = str(getattr(self.processor, "video_token", None) or video_placeholder)
        self.video_placeholder = video_placeholder

    def has_placeholders(self, text: str) -> bool:
        return any(token and token in text for token in (self.image_token, self.video_token))

    def prompt(self, text: str, pictures: Sequence[Any], videos: Sequence[str]) -> Prompt:
        """Use `text` as it is if it has placeholders; else the chat template; else the placeholders, then `text`."""
        if self.has_placeholders(text) or not (pictures or videos):
            return Prompt(text, pictures, videos)
        content = [*[{"type": "image"}] * len(pictures), *[{"type": "video"}] * len(videos)]
        message = [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]
        with contextlib.suppress(ValueError, AttributeError):  # no processor, or no template
            filled = str(self.processor.apply_chat_template(message, add_generation_prompt=True, tokenize=False))
            if not videos or self.video_token in filled:  # a template may know only images
                return Prompt(filled, pictures, videos)
        placeholders = [self.image_token] * len(pictures) + [self.video_placeholder] * len(videos)
        return Prompt("\n".join([*placeholders, text]), pictures, videos)


def build(config: Any, text: str | None, pictures: Sequence[Any], videos: Sequence[str]) -> list[Prompt]:
    """Return the prompts for the model that vLLM's `config` describes. Raise ValueError for a video that it refuses."""
    placeholders = [video_files.load(video, config).placeholder for video in videos]
    template, pools = Template(config, next(iter(placeholders), "")), runners.is_pooling(config)
    groups: list[tuple[Sequence[Any], Sequence[str]]] = [(pictures, videos)]
    if not (pictures or videos):
        sees = any(hasattr(config.hf_config, name) for name in ("vision_config", "vq_config", "timm_model_ids"))
        if sees and not text:  # text alone would never reach the tower
            groups = [([images.pattern(640, 480, 0)], []), ([images.pattern(400, 700, 1)], [])]
    elif pools and not template.has_placeholders(text or ""):  # each file is a document
        groups = [*(([picture], []) for picture in pictures), *(([], [video]) for video in videos)]
    if pools and any(groups[0]) and hasattr(runners.hf_class(config.hf_config), "get_text_features"):  # as CLIP
        if text:
            raise ValueError("it embeds a text or an image, but not both: give --prompt or --image")
        return [Prompt("", *group) for group in groups]
    text = text or ("Describe what you see." if any(groups[0]) else "Once upon a time")
    rounds = -(-POOLED_SAMPLES // len(groups)) if pools and config.dtype.itemsize < 4 else 1
    texts = [text, *(f"{text} ({number})" for number in range(1, rounds))]
    return [template.prompt(each, *group) for each in texts for group in groups]
