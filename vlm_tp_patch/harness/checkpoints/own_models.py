"""Models that vLLM implements natively."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import transformers as hf
from safetensors.torch import load_file, save_file

from . import transformers_models
from .common import CHAT_TEMPLATE, IMAGE_TOKEN_ID, TEXT, roughen, tokenizer

QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}  # vLLM's classes know only these spellings
QWEN_TOKENS.update(vision_start="<|vision_start|>", vision_end="<|vision_end|>")
QWEN_TOKEN_IDS = {f"{name}_token_id": IMAGE_TOKEN_ID + number for number, name in enumerate(QWEN_TOKENS)}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}


def qwen_tokenizer() -> Any:
    words = tokenizer(list(QWEN_TOKENS.values()), **{f"{name}_token": token for name, token in QWEN_TOKENS.items()})
    image, video = (  # without the marks, two images in a row would count as one
        repr(QWEN_TOKENS["vision_start"] + QWEN_TOKENS[kind] + QWEN_TOKENS["vision_end"]) for kind in ("image", "video")
    )
    words.chat_template = CHAT_TEMPLATE.replace("'IMAGE'", f"({video} if 'video' in part['type'] else {image})")
    return words


def qwen2_5_vl(folder: Path) -> None:
    """Save a Qwen2.5-VL with MLPs as awkwardly wide as the real one's, and up to 4096 patches, in windows."""
    vision = {"depth": 4, "hidden_size": 160, "intermediate_size": 420, "num_heads": 2, "fullatt_block_indexes": [1, 3]}
    config = hf.Qwen2_5_VLConfig(
        vision_config={**vision, "out_hidden_size": TEXT["hidden_size"]},
        text_config={**TEXT, "rope_parameters": dict(ROPE)},
        **QWEN_TOKEN_IDS,
    )
    roughen(hf.Qwen2_5_VLForConditionalGeneration(config)).save_pretrained(folder)
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 896 * 896}}
    pixels, frames = hf.Qwen2VLImageProcessor(**size), hf.Qwen2VLVideoProcessor(**size)
    hf.Qwen2_5_VLProcessor(pixels, qwen_tokenizer(), frames).save_pretrained(folder)


def qwen3_vl(folder: Path, heads: int = 2) -> None:
    """Save a Qwen3-VL, whose tower also returns the features of an inner layer."""
    vision: dict[str, Any] = {"depth": 2, "hidden_size": 32 * heads, "intermediate_size": 64, "num_heads": heads}
    vision.update(num_position_embeddings=16, out_hidden_size=TEXT["hidden_size"], deepstack_visual_indexes=[0])
    text = {**TEXT, "head_dim": 64, "rope_parameters": {**ROPE, "mrope_interleaved": True}}
    config = hf.Qwen3VLConfig(vision_config=vision, text_config=text, **QWEN_TOKEN_IDS)
    roughen(hf.Qwen3VLForConditionalGeneration(config)).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 192 * 192}, "patch_size": 16}
    pixels, frames = hf.Qwen2VLImageProcessor(**sizes), hf.Qwen3VLVideoProcessor(**sizes)
    hf.Qwen3VLProcessor(pixels, qwen_tokenizer(), frames).save_pretrained(folder)


def as_published(folder: Path) -> None:
    """Give the weights transformers 4's names, which native classes need, and add Gemma's tokens for new lines."""
    weights = load_file(folder / "model.safetensors")
    renamed = {
        re.sub(r"(?<=vision_tower\.)(vision_model\.)?", "vision_model.", name.removeprefix("model.")): x.clone()
        for name, x in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    words = hf.AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["\n" * count for count in range(1, 5)])
    words.save_pretrained(folder)


def gemma3(folder: Path) -> None:
    transformers_models.gemma3(folder)
    as_published(folder)


def llava(folder: Path) -> None:
    transformers_models.llava(folder, architectures=["LlamaForCausalLM"])
    as_published(folder)


def internvl(folder: Path) -> None:
    transformers_models.internvl(folder)


def qwen2_audio(folder: Path) -> None:
    tokens = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    audio = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 136}
    config = hf.Qwen2AudioConfig(
        audio_config=audio, text_config={**TEXT, "model_type": "qwen2"}, audio_token_index=IMAGE_TOKEN_ID
    )
    roughen(hf.Qwen2AudioForConditionalGeneration(config)).save_pretrained(folder)
    words = tokenizer(list(tokens.values()), **tokens)
    hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), words).save_pretrained(folder)
