"""Tiny models of today's families, each with counts that stock can't shard over its number of ranks."""

import functools
import json
from typing import NamedTuple

import torch
import transformers as hf
from quantized import FORMATS, quantize_files

from vlm_tp_patch.harness import Prompt
from vlm_tp_patch.harness.cases import QWEN_IMAGE
from vlm_tp_patch.harness.checkpoints import own_models
from vlm_tp_patch.harness.checkpoints.common import TEXT, roughen, tokenizer
from vlm_tp_patch.harness.images import pattern

GEMMA_TOKENS = {"image": "<|image|>", "video": "<|video|>", "audio": "<|audio|>"}
GEMMA_TOKENS.update(boi="<|image>", eoi="<image|>", boa="<|audio>", eoa="<audio|>")
WIDE_LINEAR_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


class Model(NamedTuple):
    build: object
    counts: dict
    tp: int
    changes: str  # as the log has them
    options: dict = {}
    scheme: str = ""
    placeholder: str = QWEN_IMAGE

    def save(self, folder, dtype="float32"):
        """The engine's arguments."""
        torch.manual_seed(0)
        self.build(folder, **self.counts)
        if self.scheme:
            dtype = dtype.replace("32", "16")
            quantize_files(folder, FORMATS[self.scheme], dtype=dtype)
        limits = {"limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0}} if self.placeholder else {}
        return {"model": str(folder), "dtype": dtype, "max_model_len": 1024, "max_num_seqs": 4, **limits}

    def prompts(self):
        pictures = [pattern(120, 90, 0), pattern(70, 100, 1)] if self.placeholder else []
        return [Prompt("Once upon a time"), Prompt(self.placeholder * 2 + "What is this?", pictures)]


def heads(queries, kv, **more):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, **more}


def gemma4(folder, **changes):
    """Its global layers have wider heads than its sliding ones. The config has the published checkpoints' keys."""
    text = {**TEXT, "head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 0, **changes}
    text["layer_types"] = ["sliding_attention", "full_attention"] * (text["num_hidden_layers"] // 2)
    ids = {f"{name}_token_id": 4 + number for number, name in enumerate(GEMMA_TOKENS)}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    vision = heads(2, 2, hidden_size=64, intermediate_size=64, head_dim=32, num_hidden_layers=1)
    config = hf.Gemma4Config(text_config=dict(text), vision_config=vision, **ids)
    roughen(hf.Gemma4ForConditionalGeneration(config)).save_pretrained(folder)
    words = tokenizer(list(GEMMA_TOKENS.values()), **{f"{name}_token": own for name, own in GEMMA_TOKENS.items()})
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(), words, hf.Gemma4VideoProcessor()
    hf.Gemma4Processor(*parts).save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    stored["text_config"].pop("per_layer_config")
    stored["text_config"].update(text)
    stored["vision_config"]["default_output_length"] = 280
    (folder / "config.json").write_text(json.dumps(stored))


def decoder(kind, folder, **changes):
    config = getattr(hf, f"{kind}Config")(**{**TEXT, **changes})
    roughen(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def text_only(kind, counts, tp, changes):
    return Model(functools.partial(decoder, kind), counts, tp, changes, placeholder="")


def quantized_qwen(scheme, tp=2):
    """Three heads, and an MLP of three groups."""
    counts, width = heads(3, 1, hidden_size=384, intermediate_size=384), ""
    if "channel" in scheme or scheme == "ct-w8a8":  # no groups, so only a width that TP does not divide stops stock
        counts, width = heads(4, 4, hidden_size=512, intermediate_size=512), "KV heads 4 to 6, MLP width 512 to"
    return Model(own_models.qwen2_5_vl, counts, tp, width or "query heads 3 to 4, MLP width 384 to 512", scheme=scheme)


def quantized_experts(scheme, width, changes):
    counts = heads(3, 1, head_dim=128, moe_intermediate_size=width)
    return Model(own_models.qwen3_vl_moe, counts, 2, changes, scheme=scheme)


MOE = heads(32, 4, moe_intermediate_size=160)
SHARED_EXPERT = {**own_models.EXPERTS, "shared_expert_intermediate_size": 101}
HYBRID = heads(24, 4, head_dim=128, linear_num_key_heads=16, linear_num_value_heads=48, **WIDE_LINEAR_HEADS)
HYBRID_CHANGES = "key heads 16 to 18, linear-attention value heads 48 to 54"
MODELS = {
    "qwen2.5-vl": Model(own_models.qwen2_5_vl, heads(6, 2, hidden_size=384), 4, "query heads 6 to 8."),
    "qwen3-vl-moe": Model(own_models.qwen3_vl_moe, MOE, 3, "32 to 48, KV heads 4 to 6, expert width 160 to 168."),
    "expert parallelism": Model(
        own_models.qwen3_vl_moe, MOE, 3, "32 to 48, KV heads 4 to 6.", {"enable_expert_parallel": True}
    ),
    "qwen3.5": Model(own_models.qwen3_5, HYBRID, 3, HYBRID_CHANGES),
    "awq qwen3.5": Model(own_models.qwen3_5, HYBRID, 3, HYBRID_CHANGES, scheme="awq"),
    "fp8 qwen3.5": Model(own_models.qwen3_5, HYBRID, 3, HYBRID_CHANGES, scheme="fp8-block"),
    "qwen3.5-moe": Model(
        own_models.qwen3_5,
        heads(3, 1, linear_num_key_heads=3, linear_num_value_heads=6, shared_expert_intermediate_size=101),
        2,
        "value heads 6 to 8, shared expert width 101 to 112.",
    ),
    "fp8 shared expert": Model(
        own_models.qwen3_5,
        heads(2, 2, head_dim=128, moe_intermediate_size=384, shared_expert_intermediate_size=384, **WIDE_LINEAR_HEADS),
        2,
        ": shared expert width 384 to 512.",
        scheme="fp8-block",
    ),
    "gemma4-31b": Model(
        gemma4,
        heads(32, 16, num_global_key_value_heads=4, attention_k_eq_v=True),
        3,
        "query heads 32 to 36, KV heads 4 to 9, KV heads 16 to 18",
        placeholder=GEMMA_TOKENS["image"],
    ),
    "gemma4-e4b": Model(
        gemma4,
        heads(8, 2, num_hidden_layers=4, num_kv_shared_layers=2, use_double_wide_mlp=True)
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TEXT["vocab_size"]},
        3,
        "query heads 8 to 12, KV heads 2 to 3, MLP width 256 to 264",
        placeholder=GEMMA_TOKENS["image"],
    ),
    "gemma4-moe": Model(
        gemma4,
        heads(4, 2, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64)
        | {"num_global_key_value_heads": 1, "attention_k_eq_v": True},
        3,
        "expert width 64 to 72",
        placeholder=GEMMA_TOKENS["image"],
    ),
    "a dense layer before experts": text_only(
        "Glm4Moe",
        heads(3, 1, head_dim=64, first_k_dense_replace=1, n_routed_experts=4, num_experts_per_tok=2)
        | {"moe_intermediate_size": 75, "n_shared_experts": 3},
        2,
        "query heads 3 to 4, expert width 75 to 80",
    ),
    "a shared expert on the Transformers backend": text_only(
        "Qwen2Moe",
        heads(3, 1, hidden_size=192, **SHARED_EXPERT),
        2,
        "query heads 3 to 4, shared expert width 101 to 112",
    ),
    "dropout in attention": text_only("SeedOss", heads(3, 1, head_dim=64), 2, "query heads 3 to 4."),
    "a constructor that reads a tensor": text_only("Apertus", heads(3, 1, hidden_size=192), 2, "query heads 3 to 4."),
    "interleaved linear attention": text_only(
        "Qwen3Next",
        heads(2, 2, head_dim=64, layer_types=["linear_attention", "full_attention"], **own_models.EXPERTS)
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "shared_expert_intermediate_size": 64},
        2,
        "key heads 3 to 4",
    ),
    **{name: quantized_qwen(name) for name in ("ct-w4a16", "ct-w4a16-asym", "ct-fp8-block")},
    **{name: quantized_qwen(name, 3) for name in ("ct-w8a8", "ct-fp8-channel", "ct-w8a16-channel")},
    **{
        f"{name} experts": quantized_experts(name, 384, "expert width 384 to 512")
        for name in ("ct-w4a16", "ct-fp8-block")
    },
    **{
        f"{name} experts": quantized_experts(name, 128, "")._replace(tp=3, changes="expert width 128 to")
        for name in ("awq", "gptq", "fp8-block", "ct-fp8-channel")
    },
}
