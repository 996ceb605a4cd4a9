"""What an architecture needs beyond the shrunk defaults of its Transformers classes, which often don't fit together."""

from __future__ import annotations

from typing import NamedTuple

from . import inputs


class Recipe(NamedTuple):
    config: dict = {}  # laid over the shrunk config
    pixels: dict = {}  # options of the image and video processors
    sound: dict = {}  # of the feature extractor
    processor: dict = {}
    tokens: dict = {}  # the tokenizer's named tokens
    model_type: str = ""  # if Transformers has no class of the architecture's name
    processor_of: str | None = None  # another model type, or "" if vLLM makes the processor itself
    files: dict = {}  # further JSON files
    engine: dict = {}
    is_heavy: bool = False  # it can't be made small, so it gets two items of each kind and no odd ones
    inputs: dict = {}  # a modality -> its function in inputs.py, in place of a processor
    sizes_in_code: dict = {}  # "module:function" -> smaller arguments, where a config has no say


def square(side: int) -> dict:
    return {"height": side, "width": side}


def part(model_type: str, **changes) -> dict:
    return {"model_type": model_type, **changes}


QWEN2 = part("qwen2", architectures=["Qwen2ForCausalLM"])
QWEN3 = part("qwen3", architectures=["Qwen3ForCausalLM"])
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
OMNI_TOKENS = {"image_token": "<|IMAGE|>", "video_token": "<|VIDEO|>", "audio_token": "<|AUDIO|>"}
SIGLIP = part("siglip_vision_model", image_size=56, patch_size=14, vision_use_head=False)
GRIDS = {"image_grid_pinpoints": [[56, 56], [56, 112], [112, 56], [112, 112]]}
DEEPSEEK = {"use_mla": False, "kv_lora_rank": None, "q_lora_rank": None, "first_k_dense_replace": 2}
DEEPSEEK.update(qk_nope_head_dim=0, qk_rope_head_dim=0, v_head_dim=0, architectures=["DeepseekV2ForCausalLM"])

INTERN_VIT = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4}
INTERN_VIT.update(image_size=56, patch_size=14, qkv_bias=True, qk_normalization=True, norm_type="rms_norm")
INTERN_VIT.update(hidden_act="gelu", layer_norm_eps=1e-6, initializer_factor=1.0)
TILES = {"min_dynamic_patch": 1, "max_dynamic_patch": 6, "dynamic_image_size": True, "use_thumbnail": True}
TILES.update(force_image_size=56, downsample_ratio=0.5, select_layer=-1, ps_version="v2", use_msac=False)
INTERNVL_CHAT = Recipe({**TILES, "vision_config": INTERN_VIT, "text_config": QWEN2}, model_type="open")
INTERNVL = Recipe({"vision_config": {"image_size": [56, 56]}}, processor={"image_seq_length": 4}, model_type="internvl")
ONEVISION = Recipe(
    {**GRIDS, "vision_config": SIGLIP},
    GRIDS,
    processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    model_type="llava_onevision",
)
PIXTRAL = Recipe(pixels={"patch_size": square(14)}, processor={"spatial_merge_size": 2})
IDEFICS = Recipe(
    {"vision_config": {"image_size": 256}}, {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 256}}
)
GEMMA4 = {"vision_config": part("gemma4_vision"), "audio_config": part("gemma4_audio")}
GRANITE_SPEECH = Recipe({"window_size": 15, "has_lora_adapter": False})
QWEN3_ASR = Recipe({"audio_config": {"conv_chunksize": 500, "max_source_positions": 1500}}, model_type="qwen3_asr")
DEEPSEEK_VL = {"text_config": ..., "language_config": part("deepseek_v2", **DEEPSEEK), "tile_tag": "2D"}
SAM = {"encoder_embed_dim": 32, "encoder_depth": 2, "encoder_num_heads": 2, "encoder_global_attn_indexes": []}
MODELS = "vllm.model_executor.models"


def deepseek_ocr(width: int, sizes: dict, model_type: str = "deepseek_vl_v2") -> Recipe:
    projector = {"projector_type": "linear", "input_dim": width, "n_embed": 64}
    return Recipe(
        {**DEEPSEEK_VL, "projector_config": projector, "vision_config": {"image_size": 1024}},
        model_type=model_type,
        processor_of="",
        sizes_in_code=sizes,
        is_heavy=True,
    )


SAM_AND_CLIP = {
    f"{MODELS}.deepencoder:_build_sam": SAM,
    f"{MODELS}.deepseek_ocr:CLIPVisionConfig": {"num_hidden_layers": 1, "intermediate_size": 64},
}
STEP_VISION = {
    "width": 32,
    "layers": 2,
    "heads": 2,
    "mlp_ratio": 2,
    "image_size": 728,
    "patch_size": 14,
    "output_dim": None,
}
STEP_VISION.update(
    ls_init_value=0.1, hidden_act="quick_gelu", use_cls_token=False, use_abs_posemb=True, use_rope2d=True
)
STEP_VISION.update(use_ln_pre=True, use_ln_post=False)
KIMI_PIXELS = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4, "fixed_output_tokens": None}
KIMI_PIXELS.update(image_mean=[0.5] * 3, image_std=[0.5] * 3, in_patch_limit=1024, patch_limit_on_one_side=512)

LLAMA = part("llama", architectures=["LlamaForCausalLM"])
DECODER = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER.update(num_key_value_heads=4, head_dim=16, vocab_size=1024, max_position_embeddings=4096, hidden_act="silu")
DECODER.update(rms_norm_eps=1e-6, layer_norm_eps=1e-6, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
DECODER.update(tie_word_embeddings=False)
MOLMO_TEXT = {**DECODER, "qkv_bias": True, "norm_after": False}
MOLMO_VIT = {"image_default_input_size": (56, 56), "image_num_pos": 17, "image_emb_dim": 64, "image_mlp_dim": 104}
MOLMO2 = {
    "text_config": {**MOLMO_TEXT, "additional_vocab_size": 0, "rope_theta": 1e4, "rope_scaling_layers": None}
    | {"use_qk_norm": False, "qk_norm_type": "olmo"},
    "vit_config": {**DECODER, "image_default_input_size": [56, 56], "image_patch_size": 14, "image_num_pos": 16},
    "adapter_config": {**DECODER, "vit_layers": [-1, -2], "pooling_attention_mask": True, "text_hidden_size": 64},
    "image_patch_id": 9,
}
MINICPM = {**DECODER, "hidden_size": 256, "version": 4.5, "query_num": 4, "drop_vision_last_layer": False}
MINICPM.update(vision_config=SIGLIP, attention_bias=False)
EVA = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_heads": 4, "in_channels": 3}
EVA.update(image_size=56, patch_size=14, num_positions=17, scaling_factor=8, dropout_prob=0.0)
EVA.update(hidden_act="gelu", layer_norm_eps=1e-6)
PHI3V = {**DECODER, "img_processor": {"image_dim_out": 1024, "num_img_tokens": 144, "layer_idx": 0}}
PHI3V.update(embd_layer={"use_hd_transform": True, "with_learnable_separator": True, "hd_transform_order": "sub_glb"})
PIXTRAL_VIT = {**DECODER, "num_channels": 3, "image_size": 224, "patch_size": 14, "rope_theta": 1e4}
VOXTRAL_AUDIO = part("whisper", downsample_factor=4, window_size=400, hop_length=160, sampling_rate=16000)
VOXTRAL_AUDIO.update(max_source_positions=100, global_log_mel_max=None, is_encoder_decoder=False)


def unprocessed(config: dict, model_type: str = "open", **functions) -> Recipe:
    return Recipe(config, model_type=model_type, processor_of="", inputs=functions)


# By architecture, without "ForConditionalGeneration".
RECIPES = {
    "Bee": ONEVISION,
    "Canary": Recipe({"encoder_config": {"subsampling_conv_channels": 16}}, sound={"feature_size": 128}),
    "CohereCompass": Recipe({"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": True}}),
    "Cosmos3": Recipe(model_type="cosmos3_omni", processor_of="qwen3_vl"),
    "DeepseekOCRForCausalLM": deepseek_ocr(2048, SAM_AND_CLIP),
    "DeepseekOCR2ForCausalLM": deepseek_ocr(
        896,
        {
            f"{MODELS}.deepseek_ocr2:ImageEncoderViT": {"depth": 1, "embed_dim": 32, "num_heads": 2},
            f"{MODELS}.deepseek_ocr2:build_qwen2_decoder_as_encoder": {"decoder_layer": 1, "intermediate_size": 64},
        },
    ),
    "UnlimitedOCRForCausalLM": deepseek_ocr(2048, SAM_AND_CLIP, "unlimited_ocr")._replace(
        engine={"mm_encoder_attn_backend": "TORCH_SDPA"}
    ),
    "DeepseekVLV2ForCausalLM": Recipe(
        {**DEEPSEEK_VL, "projector_config": {"input_dim": 64, "n_embed": 64}, "vision_config": {"patch_size": 14}},
        model_type="deepseek_vl_v2",
        processor_of="",
        files={
            "processor_config.json": {
                "processor_class": "DeepseekVLV2Processor",
                "patch_size": 14,
                "downsample_ratio": 2,
                "candidate_resolutions": [[384, 384]],
            }
        },
        sizes_in_code={"timm:create_model": {"embed_dim": 64, "depth": 2, "num_heads": 4, "mlp_ratio": 2}},
    ),
    "DiffusionGemmaForBlockDiffusion": Recipe(processor_of="gemma4"),
    "Eagle2_5_VL": INTERNVL_CHAT._replace(config={**TILES, "vision_config": SIGLIP, "text_config": QWEN2}),
    "Gemma3": Recipe({"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "Gemma3n": Recipe(
        {
            "text_config": {"num_kv_shared_layers": 0},
            "vision_config": {"hidden_size": 2048, "vocab_offset": 768},
            "audio_config": {"vocab_offset": 896},
        },
        {"size": square(128)},
        sizes_in_code={
            "timm:create_model": {"channel_multiplier": 0.1},
            "timm.models.mobilenetv5:decode_arch_def": {"depth_multiplier": 0.1},
        },
        is_heavy=True,
    ),
    "Gemma4": Recipe(GEMMA4, {"max_soft_tokens": 70}, engine={"mm_processor_kwargs": {"max_soft_tokens": 70}}),
    "Gemma4Unified": Recipe(
        {
            "vision_config": part("gemma4_unified_vision", mm_embed_dim=64, output_proj_dims=64),
            "audio_config": part("gemma4_unified_audio", audio_embed_dim=640),
        }
    ),
    "Glm4vMoe": Recipe({"text_config": {"head_dim": 32, "use_qk_norm": False}}, processor_of="glm4v"),
    "GlmAsr": Recipe({"audio_config": {"intermediate_size": 256}}),
    "GlmOcr": Recipe(processor_of="glm4v"),
    "Granite4Vision": Recipe(
        {
            **GRIDS,
            "vision_config": SIGLIP,
            "deepstack_layer_map": [[-1, 0]],
            "downsample_rate": "1/2",
            "spatial_target_layers": [1],
            "vision_feature_select_strategy": "full",
        },
        GRIDS,
        processor={"downsample_rate": "1/2"},
    ),
    "GraniteSpeech": GRANITE_SPEECH,
    "GraniteSpeechPlus": GRANITE_SPEECH,
    "H2OVLChatModel": INTERNVL_CHAT,
    "Idefics3": IDEFICS,
    "InternS1": INTERNVL,
    "InternVL": INTERNVL,
    "InternVLChatModel": INTERNVL_CHAT,
    "Lfm2Vl": Recipe({"text_config": {"block_dim": 64, "block_ff_dim": 128}}),
    "LightOnOCR": PIXTRAL._replace(
        config={"vision_feature_layer": -1, "projector_hidden_act": "gelu", "multimodal_projector_bias": False},
        model_type="lighton_ocr",
        processor_of="mistral3",
    ),
    "Llama4": Recipe(
        {
            "vision_config": {"image_size": 56, "intermediate_size": 256, "vision_output_dim": 64},
            "text_config": {"intermediate_size": 64},
        }
    ),
    "LlavaOnevision": ONEVISION,
    "Mistral3": PIXTRAL,
    "MuseGlimmer": Recipe({"out_hidden_size": 256}),
    "NVLM_D": INTERNVL_CHAT,
    "OpenCUA": Recipe(model_type="qwen2_5_vl"),
    "OpenVLAForActionPrediction": Recipe(
        model_type="openvla", sizes_in_code={"timm:create_model": {"depth": 2, "mlp_ratio": 0.25}}, is_heavy=True
    ),
    "QianfanOCR": Recipe({**TILES, "vision_config": INTERN_VIT}, processor_of=""),
    "Qwen2_5OmniThinker": Recipe(processor_of="qwen2_5_omni", tokens=OMNI_TOKENS),
    "Qwen3ASR": QWEN3_ASR,
    "Qwen3ASRRealtimeGeneration": QWEN3_ASR,
    "Qwen3OmniMoeThinker": Recipe(
        {"vision_config": {"image_size": 128, "apply_vit_abs_pos_embed": True}},
        processor_of="qwen3_omni_moe",
        tokens={**QWEN_TOKENS, "audio_token": "<|audio_pad|>"},
    ),
    "Qwen3VLMoe": Recipe({"text_config": {"norm_topk_prob": True}}, processor_of="qwen3_vl"),
    "Qwen4Exp": Recipe(
        {"vision_config": {"deepstack_visual_indexes": []}, "text_config": {"output_gate_type": "sigmoid"}}
    ),
    "R": ONEVISION,
    "SkyworkR1VChatModel": INTERNVL_CHAT,
    "Step3VL": Recipe({"text_config": QWEN3}, model_type="step3_vl"),
    "Bagel": Recipe(
        {"llm_config": QWEN2},
        model_type="bagel",
        files={"preprocessor_config.json": {"image_processor_type": "SiglipImageProcessor"}},
    ),
    "Isaac": Recipe(model_type="isaac"),
    "KimiK25": Recipe(
        {"text_config": {"n_group": 1, "topk_group": 1}},
        model_type="kimi_k25",
        processor_of="",
        files={"preprocessor_config.json": {"media_proc_cfg": KIMI_PIXELS}},
    ),
    "DotsOCRForCausalLM": Recipe(pixels={"temporal_patch_size": 1}, model_type="dots_ocr", processor_of="qwen2_vl"),
    "StepVL": Recipe({"text_config": QWEN3, "vision_config": STEP_VISION, "projector_bias": False}, model_type="open"),
    "GLM4VForCausalLM": unprocessed(
        {"vision_config": EVA, "kv_channels": 16, "original_rope": True, "tie_word_embeddings": False},
        "chatglm",
        image=inputs.glm4v,
    ),
    "KimiVL": unprocessed({"text_config": {"first_k_dense_replace": 2}}, "kimi_vl", image=inputs.kimi_vl),
    "MiniCPMV": unprocessed(MINICPM, image=inputs.minicpm),
    "MolmoForCausalLM": unprocessed(
        {**MOLMO_TEXT, "embedding_size": 1024, "attention_layer_norm": False, "layer_norm_type": "rms"}
        | {"weight_tying": False, "intermediate_size": 208},
        image=inputs.molmo,
    )._replace(sizes_in_code={f"{MODELS}.molmo:VisionBackboneConfig": {**MOLMO_VIT, "image_num_layers": 9}}),
    "Molmo2": unprocessed(MOLMO2, image=inputs.molmo2),
    "Phi3VForCausalLM": unprocessed(PHI3V, image=inputs.phi3v)._replace(is_heavy=True),
    "Pixtral": unprocessed(
        {"text_config": LLAMA, "vision_config": {**PIXTRAL_VIT, "image_token_id": 10}},
        image=inputs.pixtral,
    ),
    "UltravoxModel": unprocessed(
        {"text_config": LLAMA, "audio_config": part("whisper"), "vocab_size": 1024}, "ultravox", audio=inputs.ultravox
    ),
    "Voxtral": unprocessed({"text_config": LLAMA, "audio_config": VOXTRAL_AUDIO}, audio=inputs.voxtral),
    "PaliGemma": Recipe(pixels={"image_seq_length": 256}),
}


def recipe_of(architecture: str) -> Recipe:
    return RECIPES.get(architecture.removesuffix("ForConditionalGeneration"), Recipe())
