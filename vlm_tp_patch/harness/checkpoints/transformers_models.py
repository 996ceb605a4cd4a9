"""VLMs with different kinds of tower, saved by transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers as hf

from .common import CHAT_TEMPLATE, IMAGE_TOKEN_ID, TEXT, roughen, tokenizer

VISION = {
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 56,
    "patch_size": 14,
}
SQUARE = {"height": 56, "width": 56}


def _save(folder: Path, model: Any, processor: Any) -> None:
    roughen(model).save_pretrained(folder)
    processor.chat_template = CHAT_TEMPLATE.replace("IMAGE", getattr(processor, "boi_token", processor.image_token))
    processor.save_pretrained(folder)


def llava(folder: Path, heads: int = 4, **text: Any) -> None:
    vision = hf.CLIPVisionConfig(**{**VISION, "num_attention_heads": heads, "hidden_size": 16 * heads})
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.LlamaConfig(**{**TEXT, **text}),
        image_token_index=IMAGE_TOKEN_ID,
        image_seq_length=16,
    )
    pixels = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE)
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    _save(folder, hf.LlavaForConditionalGeneration(config), hf.LlavaProcessor(pixels, tokenizer(), **options))


def llava_onevision(folder: Path) -> None:
    grids = [[56, 56], [56, 112], [112, 56], [112, 112]]
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**VISION, vision_use_head=False),
        text_config=hf.Qwen2Config(**TEXT),
        image_token_index=IMAGE_TOKEN_ID,
        video_token_index=IMAGE_TOKEN_ID + 1,
        image_grid_pinpoints=grids,
    )
    processor = hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=grids),
        video_processor=hf.LlavaOnevisionVideoProcessor(size=SQUARE),
        tokenizer=tokenizer(["<image>", "<video>"]),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
    )
    _save(folder, hf.LlavaOnevisionForConditionalGeneration(config), processor)


def gemma3(folder: Path) -> None:
    """Save a Gemma 3. With one text layer, its answers don't need bidirectional attention, which the stand-in lacks."""
    tokens = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
    config = hf.Gemma3Config(
        vision_config=hf.SiglipVisionConfig(**VISION, vision_use_head=False),
        text_config=hf.Gemma3TextConfig(
            **{**TEXT, "num_hidden_layers": 1}, head_dim=64, query_pre_attn_scalar=64, tie_word_embeddings=False
        ),
        tie_word_embeddings=False,
        mm_tokens_per_image=16,
        boi_token_index=IMAGE_TOKEN_ID,
        image_token_index=IMAGE_TOKEN_ID + 1,
        eoi_token_index=IMAGE_TOKEN_ID + 2,
    )
    pixels = hf.Gemma3ImageProcessor(size=SQUARE)
    processor = hf.Gemma3Processor(pixels, tokenizer(list(tokens.values()), **tokens), image_seq_length=16)
    _save(folder, hf.Gemma3ForConditionalGeneration(config), processor)


def internvl(folder: Path) -> None:
    tokens = {
        "context_image_token": "<image>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<video>",
    }
    config = hf.InternVLConfig(
        vision_config=hf.InternVLVisionConfig(**VISION, attention_bias=True),
        text_config=hf.Qwen2Config(**TEXT),
        image_token_id=IMAGE_TOKEN_ID,
        image_seq_length=4,
    )
    processor = hf.InternVLProcessor(
        image_processor=hf.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=4),
        video_processor=hf.InternVLVideoProcessor(size=SQUARE),
        tokenizer=tokenizer(list(tokens.values()), **tokens),
        image_seq_length=4,
    )
    _save(folder, hf.InternVLForConditionalGeneration(config), processor)


def pixtral(folder: Path) -> None:
    config = hf.LlavaConfig(
        vision_config=hf.PixtralVisionConfig(**{**VISION, "image_size": 112}),
        text_config=hf.MistralConfig(**TEXT, sliding_window=None, head_dim=64),
        image_token_index=IMAGE_TOKEN_ID,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    pixels = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size={"height": 14, "width": 14})
    words = tokenizer(["<image>", "[IMG_BREAK]", "[IMG_END]"])
    _save(
        folder,
        hf.LlavaForConditionalGeneration(config),
        hf.PixtralProcessor(pixels, words, patch_size=14, image_token="<image>"),
    )
