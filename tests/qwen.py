"""A tiny Qwen3-VL, whose tower packs its patches and returns features of inner layers."""

import torch
import transformers as hf

from vlm_tp_patch.harness.checkpoints.common import IMAGE_TOKEN_ID, TEXT, roughen, tokenizer

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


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
    names = {"image": "<|image_pad|>", "video": "<|video_pad|>"}  # vLLM's own class knows only these spellings
    names.update(vision_start="<|vision_start|>", vision_end="<|vision_end|>")
    config = hf.Qwen3VLConfig(
        vision_config={**vision, "out_hidden_size": TEXT["hidden_size"], "deepstack_visual_indexes": [0]},
        text_config={**TEXT, "head_dim": 64, "rope_parameters": rope},
        **{f"{name}_token_id": IMAGE_TOKEN_ID + number for number, name in enumerate(names)},
    )
    roughen(hf.Qwen3VLForConditionalGeneration(config)).save_pretrained(folder)
    words = tokenizer(list(names.values()), **{f"{name}_token": token for name, token in names.items()})
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 192 * 192}, "patch_size": 16}
    hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**sizes), words, hf.Qwen3VLVideoProcessor(**sizes)).save_pretrained(
        folder
    )
