"""Models with timm towers. transformers has no classes for them, so their files are put together here."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from ...patching.modules import source_path
from .common import IMAGE_TOKEN_ID, TEXT, llama, roughen, save, tokenizer

WIDTH = TEXT["hidden_size"]


def _siglip() -> Any:
    name = "vit_so400m_patch14_siglip_384.webli"
    return roughen(timm.create_model(name, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True))


def _mlp(*widths: int) -> list[nn.Module]:
    return [roughen(nn.Linear(a, b)) for a, b in zip(widths, widths[1:])]


def deepseek_vl2(folder: Path) -> None:
    vision = _siglip()
    first, second = _mlp(4 * vision.embed_dim, WIDTH, WIDTH)
    tiling = {"candidate_resolutions": [[384, 384], [384, 768], [768, 384], [768, 768]]}
    plain_attention = {"use_mla": False, "kv_lora_rank": None, "q_lora_rank": None, "first_k_dense_replace": 2}
    plain_attention.update(qk_nope_head_dim=0, qk_rope_head_dim=0, v_head_dim=0)
    config = {
        "model_type": "deepseek_vl_v2",
        "architectures": ["DeepseekVLV2ForCausalLM"],
        "tile_tag": "2D",
        "global_view_pos": "head",
        "vision_config": {"patch_size": 14, "width": vision.embed_dim},
        "projector_config": {"input_dim": vision.embed_dim, "n_embed": WIDTH},
        "language_config": {**TEXT, **plain_attention, "architectures": ["DeepseekV2ForCausalLM"]},
        **tiling,
    }
    source = Path(source_path("vllm.model_executor.models.deepseek_vl2") or "").read_text()
    separator = "view_seperator" if "self.view_seperator" in source else "view_separator"
    parts = {"vision.": vision, "language.": llama(), "projector.layers.0.": first, "projector.layers.2.": second}
    save(folder, config, {**parts, "image_newline": torch.randn(WIDTH), separator: torch.randn(WIDTH)})
    tokenizer().save_pretrained(folder)
    processor = {"processor_class": "DeepseekVLV2Processor", "patch_size": 14, "downsample_ratio": 2, **tiling}
    (folder / "processor_config.json").write_text(json.dumps(processor))


def minicpm_v(folder: Path) -> None:
    vision, queries = _siglip(), 16
    vision.attn_pool, vision.blocks = None, vision.blocks[:-1]
    resampler = nn.ModuleDict({name: nn.LayerNorm(WIDTH) for name in ("ln_q", "ln_kv", "ln_post")})
    resampler.update(
        {"kv_proj": nn.Linear(vision.embed_dim, WIDTH, bias=False), "attn": nn.MultiheadAttention(WIDTH, 2)}
    )
    resampler.query, resampler.proj = nn.Parameter(torch.empty(queries, WIDTH)), nn.Parameter(torch.empty(WIDTH, WIDTH))
    config = {**TEXT, "model_type": "llama", "architectures": ["MiniCPMV"], "version": 2.0, "query_num": queries}
    config.update(
        drop_vision_last_layer=True, scale_emb=1, scale_depth=1, dim_model_base=WIDTH, patch_size=14, image_size=448
    )
    parts = {"vpm.": vision, "llm.": llama(), "resampler.": roughen(resampler)}
    save(folder, config, {**parts, "resampler.pos_embed": torch.randn(queries, WIDTH)})
    tokenizer().save_pretrained(folder)


def openvla(folder: Path) -> None:
    names = ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"]
    dino, siglip = (roughen(timm.create_model(name, num_classes=0, img_size=224)) for name in names)
    width = dino.embed_dim + siglip.embed_dim
    parts: dict[str, Any] = {"vision_backbone.fused_featurizer.": siglip, "language_model.": llama()}
    for name, tensor in dino.state_dict().items():
        parts["vision_backbone.featurizer." + name.replace(".gamma", ".scale_factor")] = tensor
    parts.update({f"projector.fc{i}.": layer for i, layer in enumerate(_mlp(width, 4 * width, WIDTH, WIDTH), 1)})
    config = {"model_type": "openvla", "architectures": ["OpenVLAForActionPrediction"], "timm_model_ids": names}
    text = {**TEXT, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    save(folder, {**config, "text_config": text, "image_token_index": IMAGE_TOKEN_ID}, parts)
    tokenizer().save_pretrained(folder)
