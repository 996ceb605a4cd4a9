"""Small towers of each kind that is divided by tokens, each with a call of one item."""

import timm
import torch
import transformers as hf
from towers import roughen, vit

SHAPE = {"hidden_size": 48, "intermediate_size": 200, "num_attention_heads": 3, "num_hidden_layers": 6}
GRID = {**SHAPE, "image_size": 52, "patch_size": 4}  # 169 tokens, which neither 2 nor 3 divides
PACKED = {"hidden_size": 48, "intermediate_size": 200, "num_heads": 3, "depth": 6, "patch_size": 2}
PACKED.update(out_hidden_size=8, spatial_merge_size=2)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def built(config):
    torch.manual_seed(0)
    return roughen(hf.AutoModel.from_config(config))


def timm_vit(**options):
    return vit(head_dim=16, hidden=200, depth=6, patch_size=4, **options), lambda m: m(noise(1, 3, 52, 44))


def eva():
    torch.manual_seed(0)
    shape = {"img_size": 52, "patch_size": 4, "embed_dim": 48, "depth": 6, "num_heads": 3}
    return roughen(timm.models.Eva(**shape, use_rot_pos_emb=True)), lambda m: m(noise(1, 3, 52, 52))


def on_grid(config, **options):
    return built(config), lambda m: m(noise(1, 3, 52, 52), **options)


def patches(*grids):
    table = torch.tensor(grids)
    return noise(int(table.prod(1).sum()), 3 * 2 * 2 * 2), table


def qwen3(**changes):
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

    torch.manual_seed(0)
    config = qwen.Qwen3VLVisionConfig(**{**PACKED, **changes}, num_position_embeddings=16, deepstack_visual_indexes=[1])
    return roughen(qwen.Qwen3VLVisionModel._from_config(config))


def qwen2_5(**changes):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    torch.manual_seed(0)
    config = qwen.Qwen2_5_VLVisionConfig(**{**PACKED, **changes}, window_size=12, fullatt_block_indexes=[2, 5])
    return roughen(qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config))


def packed(build, *grids, **options):
    return build(), lambda m: m(*patches(*grids), **options)


TOWERS = {
    "a class token": timm_vit,
    "register tokens": lambda: timm_vit(reg_tokens=3, init_values=0.5),
    "rotary positions after a class token": eva,
    "siglip": lambda: on_grid(hf.SiglipVisionConfig(**GRID, vision_use_head=False)),
    "clip, every layer's output": lambda: on_grid(hf.CLIPVisionConfig(**GRID), output_hidden_states=True),
    "packed patches": lambda: packed(qwen3, (1, 14, 22)),
    "windows": lambda: packed(qwen2_5, (1, 14, 22)),
    "a clip": lambda: packed(qwen3, (6, 6, 10)),
    "a clip of three frames": lambda: packed(qwen2_5, (3, 10, 14)),
    "one large image among small ones": lambda: packed(qwen3, (1, 4, 6), (1, 22, 26), (1, 6, 6), (1, 2, 4)),
}
