"""Tiny Qwen-VLs, whose towers pack their patches. 2.5 has windows, and 3 returns features of inner layers."""

import torch
import transformers as hf

from vlm_tp_patch.harness.checkpoints.common import IMAGE_TOKEN_ID, TEXT, roughen, tokenizer

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
NAMES = {"image": "<|image_pad|>", "video": "<|video_pad|>"}  # vLLM's own classes know only these spellings
NAMES.update(vision_start="<|vision_start|>", vision_end="<|vision_end|>")
TOKEN_IDS = {f"{name}_token_id": IMAGE_TOKEN_ID + number for number, name in enumerate(NAMES)}


def qwen_tokenizer():
    return tokenizer(list(NAMES.values()), **{f"{name}_token": token for name, token in NAMES.items()})


def save_qwen2_5_vl(folder):
    """Its MLPs are as awkwardly wide as the real one's, and its images have up to 4096 patches."""
    torch.manual_seed(0)
    vision = {"depth": 4, "hidden_size": 160, "intermediate_size": 420, "num_heads": 2, "fullatt_block_indexes": [1, 3]}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    config = hf.Qwen2_5_VLConfig(
        vision_config={**vision, "out_hidden_size": TEXT["hidden_size"]},
        text_config={**TEXT, "rope_parameters": rope},
        **TOKEN_IDS,
    )
    roughen(hf.Qwen2_5_VLForConditionalGeneration(config)).save_pretrained(folder)
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 896 * 896}}
    pixels, frames = hf.Qwen2VLImageProcessor(**size), hf.Qwen2VLVideoProcessor(**size)
    hf.Qwen2_5_VLProcessor(pixels, qwen_tokenizer(), frames).save_pretrained(folder)


def save_qwen3_vl(folder, heads=2):
    torch.manual_seed(0)
    vision = {
        "depth": 2,
        "hidden_size": 32 * heads,
        "intermediate_size": 64,
        "num_heads": heads,
        "num_position_embeddings": 16,
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    config = hf.Qwen3VLConfig(
        vision_config={**vision, "out_hidden_size": TEXT["hidden_size"], "deepstack_visual_indexes": [0]},
        text_config={**TEXT, "head_dim": 64, "rope_parameters": rope},
        **TOKEN_IDS,
    )
    roughen(hf.Qwen3VLForConditionalGeneration(config)).save_pretrained(folder)
    words = qwen_tokenizer()
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 192 * 192}, "patch_size": 16}
    hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**sizes), words, hf.Qwen3VLVideoProcessor(**sizes)).save_pretrained(
        folder
    )
