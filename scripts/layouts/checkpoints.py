"""Popular checkpoints' configs at their real sizes. What a config leaves out is Transformers' default."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

Config = dict[str, Any]


class Checkpoint(NamedTuple):
    architecture: str  # without "ForConditionalGeneration"
    config: Config
    assumed: str = ""  # what no copy of the published config confirmed; the page prints it


def decoder(depth: int, width: int, inner: int | None, heads: int, kv_heads: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "num_attention_heads": heads}
    return {**sizes, "num_key_value_heads": kv_heads, **({"intermediate_size": inner} if inner else {}), **more}


def experts(count: int, inner: int) -> Config:
    return {"num_experts": count, "moe_intermediate_size": inner, "num_experts_per_tok": 8}


def tower(depth: int, width: int, inner: int, heads: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner}
    return {**sizes, "num_attention_heads": heads, **more}


def qwen_tower(depth: int, width: int, inner: int, text: Config, **more: Any) -> Config:
    sizes = {"depth": depth, "hidden_size": width, "intermediate_size": inner}
    return {**sizes, "num_heads": 16, "out_hidden_size": text["hidden_size"], **more}


def mrope(theta: float, section: list[int], **more: Any) -> Config:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, "mrope_section": section, **more}}


def model(architecture: str, model_type: str, text: Config, vision: Config, **more: Any) -> Checkpoint:
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    parts = {"text_config": {**text, **tied}, "vision_config": vision}
    return Checkpoint(architecture, {"model_type": model_type, "dtype": "bfloat16", **parts, **tied, **more})


def qwen2_vl(text: Config) -> Checkpoint:
    vision = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16, "hidden_size": text["hidden_size"]}
    return model("Qwen2VL", "qwen2_vl", {**QWEN2, **text}, vision)


def qwen2_5_vl(text: Config, tower_inner: int, **more: Any) -> Checkpoint:
    return model("Qwen2_5_VL", "qwen2_5_vl", {**QWEN2, **text}, qwen_tower(32, 1280, tower_inner, text), **more)


def qwen3_vl(text: Config, vision: Config | None = None) -> Checkpoint:
    names = ("Qwen3VLMoe", "qwen3_vl_moe") if "num_experts" in text else ("Qwen3VL", "qwen3_vl")
    vision = {**qwen_tower(27, 1152, 4304, text, deepstack_visual_indexes=[8, 16, 24]), **(vision or {})}
    return model(*names, {**QWEN3, **text}, vision)


def qwen3_5(text: Config, value_heads: int) -> Checkpoint:
    names = ("Qwen3_5Moe", "qwen3_5_moe") if "num_experts" in text else ("Qwen3_5", "qwen3_5")
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (text["num_hidden_layers"] // 4)
    text = {**QWEN3_5, **text, "layer_types": kinds, "linear_num_value_heads": value_heads}
    return model(*names, text, qwen_tower(27, 1152, 4304, text, deepstack_visual_indexes=[]))


def gemma3(text: Config) -> Checkpoint:
    vision = tower(27, 1152, 4304, 16, image_size=896, patch_size=14, vision_use_head=False)
    return model("Gemma3", "gemma3", {**GEMMA3, **text}, vision)


def gemma4(text: Config, vision: Config, **more: Any) -> Checkpoint:
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * (text["num_hidden_layers"] // 6)
    return model("Gemma4", "gemma4", {**GEMMA4, **text, "layer_types": kinds}, vision, **more)


def mistral3(text: Config) -> Checkpoint:
    vision = tower(24, 1024, 4096, 16, head_dim=64, image_size=1540, patch_size=14)
    return model("Mistral3", "mistral3", {**MISTRAL, **text}, vision)


def glm4v_moe(text: Config) -> Checkpoint:
    return model("Glm4vMoe", "glm4v_moe", {**GLM, **text}, qwen_tower(24, 1536, 13696, text, num_heads=12))


def block_fp8(qwen: Checkpoint) -> Checkpoint:
    """Quantize a Qwen's decoder. vLLM matches the layers that stay in bfloat16 by their full names."""
    text, vision = qwen.config["text_config"], qwen.config["vision_config"]
    mlp = "linear_fc1", "linear_fc2"
    in_block = "attn.qkv", "attn.proj", *(f"mlp.{name}" for name in mlp)
    in_layer = "mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b"
    mergers = "merger", *(f"deepstack_merger_list.{i}" for i in range(len(vision["deepstack_visual_indexes"])))
    kept = [
        "lm_head",
        *(f"model.visual.blocks.{i}.{name}" for i in range(vision["depth"]) for name in in_block),
        *(f"model.visual.{merger}.{name}" for merger in mergers for name in mlp),
        *(f"model.language_model.layers.{i}.{name}" for i in range(text["num_hidden_layers"]) for name in in_layer),
    ]
    config = {**qwen.config, "quantization_config": {**FP8, "modules_to_not_convert": kept}}
    return Checkpoint(qwen.architecture, config, "the list of layers that are not quantized")


def assuming(what: str, checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint._replace(assumed=what)


QWEN2 = {"vocab_size": 152064, **mrope(1e6, [16, 24, 24])}
QWEN3 = {"vocab_size": 151936, "head_dim": 128, **mrope(5e6, [24, 20, 20], mrope_interleaved=True)}
QWEN3_5 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    **mrope(1e7, [11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25),
}
GEMMA3 = {"vocab_size": 262208, "sliding_window": 1024, "tie_word_embeddings": True}
GEMMA4 = {"vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": True}
LARGE_GEMMA4 = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
LARGE_GEMMA4_TOWER = tower(27, 1152, 4304, 16, num_key_value_heads=16, head_dim=72, standardize=True)
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "moe_intermediate_size": 704, "top_k_experts": 8}
MISTRAL = {"model_type": "mistral", "vocab_size": 131072, "head_dim": 128, "sliding_window": None}
GLM = {"vocab_size": 151552, "head_dim": 128, "use_qk_norm": False}
GLM.update(mrope(1e4, [8, 12, 12], partial_rotary_factor=0.5))
GLM_EXPERTS = {"n_routed_experts": 128, "moe_intermediate_size": 1408, "n_shared_experts": 1}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}

CHECKPOINTS = {
    "Qwen2-VL-7B": qwen2_vl(decoder(28, 3584, 18944, 28, 4)),
    "Qwen2.5-VL-3B": qwen2_5_vl(decoder(36, 2048, 11008, 16, 2, vocab_size=151936, tie_word_embeddings=True), 3420),
    "Qwen2.5-VL-7B": qwen2_5_vl(decoder(28, 3584, 18944, 28, 4), 3420),
    "Qwen2.5-VL-32B": qwen2_5_vl(decoder(64, 5120, 27648, 40, 8), 3456),
    "Qwen2.5-VL-72B": assuming("the tower's MLP width", qwen2_5_vl(decoder(80, 8192, 29568, 64, 8), 3456)),
    "Qwen2.5-VL-72B-AWQ": assuming(
        "the tower's MLP width",
        qwen2_5_vl(
            decoder(80, 8192, 29696, 64, 8),
            3456,
            dtype="float16",
            quantization_config={**AWQ, "modules_to_not_convert": ["visual"]},
        ),
    ),
    "Qwen3-VL-4B": qwen3_vl(
        decoder(36, 2560, 9728, 32, 8, tie_word_embeddings=True),
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]},
    ),
    "Qwen3-VL-8B": qwen3_vl(decoder(36, 4096, 12288, 32, 8)),
    "Qwen3-VL-32B": qwen3_vl(decoder(64, 5120, 25600, 64, 8)),
    "Qwen3-VL-30B-A3B": qwen3_vl(decoder(48, 2048, 6144, 32, 4, **experts(128, 768), norm_topk_prob=True)),
    "Qwen3-VL-235B-A22B-FP8": block_fp8(
        qwen3_vl(decoder(94, 4096, 12288, 64, 4, **experts(128, 1536), norm_topk_prob=True))
    ),
    "Qwen3.5-9B": qwen3_5(decoder(32, 4096, 12288, 16, 4), 32),
    "Qwen3.5-27B": qwen3_5(decoder(64, 5120, 17408, 24, 4), 48),
    "Qwen3.5-35B-A3B-FP8": block_fp8(
        qwen3_5(decoder(40, 2048, None, 16, 2, **experts(256, 512), shared_expert_intermediate_size=512), 32)
    ),
    "gemma-3-27b": gemma3(decoder(62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168)),
    "gemma-4-E4B": assuming(
        "the towers, which are Transformers' defaults",
        gemma4(
            decoder(42, 2560, 10240, 8, 2, num_kv_shared_layers=18, hidden_size_per_layer_input=256),
            tower(16, 768, 3072, 12, use_clipped_linears=True),
            audio_config={"model_type": "gemma4_audio"},
        ),
    ),
    "gemma-4-26B-A4B": gemma4(
        decoder(30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **LARGE_GEMMA4, **GEMMA4_EXPERTS),
        LARGE_GEMMA4_TOWER,
    ),
    "gemma-4-31B": gemma4(
        decoder(60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **LARGE_GEMMA4), LARGE_GEMMA4_TOWER
    ),
    "Mistral-Small-3.2-24B": assuming(
        "that vLLM loads it in Transformers' format, and not in Mistral's", mistral3(decoder(40, 5120, 32768, 32, 8))
    ),
    "GLM-4.5V": glm4v_moe(decoder(46, 4096, 10944, 96, 8, **GLM_EXPERTS, first_k_dense_replace=1)),
}
PROCESSOR_OF = {"Qwen3VLMoe": "qwen3_vl", "Glm4vMoe": "glm4v"}


def write(name: str, folder: Path) -> None:
    """Write a checkpoint's config, with a small tokenizer and a processor, and without weights. It needs vLLM."""
    from architectures import checkpoint, recipes
    from vllm import ModelRegistry

    short, config, _ = CHECKPOINTS[name]
    architecture = f"{short}ForConditionalGeneration"
    recipe = recipes.PIXTRAL if short == "Mistral3" else recipes.Recipe(processor_of=PROCESSOR_OF.get(short))
    recipe = recipe._replace(config={"vision_config": config["vision_config"]})  # to fit the processor to the tower
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint.write(architecture, recipe, ModelRegistry.models[architecture].load_model_cls(), folder)
    small = json.loads((folder / "config.json").read_text())
    tokens = {key: value for key, value in small.items() if key.endswith(("_token_id", "_token_index"))}
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **tokens, **config}))
