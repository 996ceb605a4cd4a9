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
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR_ATTENTION.update(linear_key_head_dim=32, linear_value_head_dim=64)


def _rope(rotated: int, **more: Any) -> dict[str, Any]:
    """Return M-RoPE's parameters for heads of which `rotated` channels turn."""
    side = rotated * 5 // 32
    return {**ROPE, "mrope_section": [rotated // 2 - 2 * side, side, side], **more}


def qwen_tokenizer() -> Any:
    words = tokenizer(list(QWEN_TOKENS.values()), **{f"{name}_token": token for name, token in QWEN_TOKENS.items()})
    image, video = (  # without the marks, two images in a row would count as one
        repr(QWEN_TOKENS["vision_start"] + QWEN_TOKENS[kind] + QWEN_TOKENS["vision_end"]) for kind in ("image", "video")
    )
    words.chat_template = CHAT_TEMPLATE.replace("'IMAGE'", f"({video} if 'video' in part['type'] else {image})")
    return words


def qwen2_5_vl(folder: Path, **text_changes: Any) -> None:
    """Save a Qwen2.5-VL with MLPs as awkwardly wide as the real one's, and up to 4096 patches, in windows."""
    vision = {"depth": 4, "hidden_size": 160, "intermediate_size": 420, "num_heads": 2, "fullatt_block_indexes": [1, 3]}
    text = {**TEXT, **text_changes}
    text.setdefault("rope_parameters", _rope(text["hidden_size"] // text["num_attention_heads"]))
    vision["out_hidden_size"] = text["hidden_size"]
    config = hf.Qwen2_5_VLConfig(vision_config=vision, text_config=text, **QWEN_TOKEN_IDS)
    roughen(hf.Qwen2_5_VLForConditionalGeneration(config)).save_pretrained(folder)
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 896 * 896}}
    pixels, frames = hf.Qwen2VLImageProcessor(**size), hf.Qwen2VLVideoProcessor(**size)
    hf.Qwen2_5_VLProcessor(pixels, qwen_tokenizer(), frames).save_pretrained(folder)


def _save_qwen3(folder: Path, family: str, text: dict[str, Any], heads: int = 2, deepstack: bool = True) -> None:
    """Save a model with Qwen3-VL's tower and processor. `family` begins the names of its classes in transformers."""
    vision: dict[str, Any] = {"depth": 2, "hidden_size": 32 * heads, "intermediate_size": 64, "num_heads": heads}
    vision.update(num_position_embeddings=16, out_hidden_size=text["hidden_size"])
    vision["deepstack_visual_indexes"] = [0] if deepstack else []
    config = getattr(hf, f"{family}Config")(vision_config=vision, text_config=text, **QWEN_TOKEN_IDS)
    model = roughen(getattr(hf, f"{family}ForConditionalGeneration")(config))
    for name, param in model.named_parameters():
        if name.endswith("A_log"):  # a fresh state fades within a token, which would hide a wrong cache
            param.data.uniform_(-5, -1)
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 192 * 192}, "patch_size": 16}
    pixels, frames = hf.Qwen2VLImageProcessor(**sizes), hf.Qwen3VLVideoProcessor(**sizes)
    hf.Qwen3VLProcessor(pixels, qwen_tokenizer(), frames).save_pretrained(folder)


def _qwen3_text(rotated_share: float = 1, **changes: Any) -> dict[str, Any]:
    text = {**TEXT, "head_dim": 64, **changes}
    partial = {"partial_rotary_factor": rotated_share} if rotated_share < 1 else {}
    return {"rope_parameters": _rope(int(text["head_dim"] * rotated_share), mrope_interleaved=True, **partial), **text}


def qwen3_vl(folder: Path, heads: int = 2, **text_changes: Any) -> None:
    """Save a Qwen3-VL, whose tower has `heads` heads and also returns the features of an inner layer."""
    _save_qwen3(folder, "Qwen3VL", _qwen3_text(**text_changes), heads)


def qwen3_vl_moe(folder: Path, **text_changes: Any) -> None:
    """Save a Qwen3-VL with routed experts in each layer."""
    _save_qwen3(folder, "Qwen3VLMoe", _qwen3_text(**{**EXPERTS, "norm_topk_prob": True, **text_changes}))
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name, x in weights.items():
        if ".experts." in name:  # published as [experts, in, out], which transformers can't tell in a square matrix
            weights[name] = ((x + x.mT) * 0.5**0.5 if x.shape == x.mT.shape else x.mT).contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def qwen3_5(folder: Path, **text_changes: Any) -> None:
    """Save a Qwen3.5 whose layers take turns at linear and full attention.

    If `text_changes` has a field for experts, it is the MoE class, which has a shared expert too.
    """
    is_moe = any("expert" in name or "moe" in name for name in text_changes)
    experts = {**EXPERTS, "shared_expert_intermediate_size": 128} if is_moe else {}
    text = _qwen3_text(0.25, **{**LINEAR_ATTENTION, **experts, **text_changes})
    kinds = ("linear_attention", "full_attention")
    text.setdefault("layer_types", [kinds[layer % 2] for layer in range(text["num_hidden_layers"])])
    _save_qwen3(folder, "Qwen3_5Moe" if is_moe else "Qwen3_5", text, deepstack=False)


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
