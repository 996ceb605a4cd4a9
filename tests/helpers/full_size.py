"""Popular models at their real sizes, for `--load-format dummy`: `python tests/helpers/full_size.py FOLDER`."""

import json
import sys
from pathlib import Path

import transformers as hf

from vlm_tp_patch.harness.checkpoints.common import CHAT_TEMPLATE, tokenizer
from vlm_tp_patch.harness.checkpoints.own_models import QWEN_TOKEN_IDS, qwen_tokenizer
from vlm_tp_patch.harness.checkpoints.timm_models import deepseek_vl2

IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}


def decoder(width, inner, depth, heads, kv_heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **IDS, **more}


def save(folder, architecture, config, processor, placeholder=None):
    config.architectures = [f"{architecture}ForConditionalGeneration"]
    processor.chat_template = (
        CHAT_TEMPLATE.replace("IMAGE", placeholder) if placeholder else processor.tokenizer.chat_template
    )
    config.save_pretrained(folder)
    processor.save_pretrained(folder)


def qwen2_5_vl_7b(folder):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = decoder(3584, 18944, 28, 28, 4, vocab_size=152064, max_position_embeddings=32768, rope_parameters=rope)
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    pixels = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 16384 * 28 * 28})
    processor = hf.Qwen2_5_VLProcessor(pixels, qwen_tokenizer(), hf.Qwen2VLVideoProcessor())
    save(
        folder,
        "Qwen2_5_VL",
        hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **QWEN_TOKEN_IDS),
        processor,
    )


def qwen3_vl_4b(folder):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = decoder(2560, 9728, 36, 32, 8, head_dim=128, vocab_size=151936, rope_parameters=rope)
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
    config = hf.Qwen3VLConfig(
        text_config=text, vision_config={**vision, "deepstack_visual_indexes": [5, 11, 17]}, **QWEN_TOKEN_IDS
    )
    pixels = hf.Qwen2VLImageProcessor(size={"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}, patch_size=16)
    frames = hf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
    save(folder, "Qwen3VL", config, hf.Qwen3VLProcessor(pixels, qwen_tokenizer(), frames))


def gemma3_4b(folder):
    names = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
    words = tokenizer(list(names.values()), **names)
    words.add_tokens(["\n" * count for count in range(1, 5)])
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision = hf.SiglipVisionConfig(**sizes, patch_size=14, image_size=896, vision_use_head=False)
    text = hf.Gemma3TextConfig(**decoder(2560, 10240, 34, 8, 4, head_dim=256, sliding_window=1024))
    config = hf.Gemma3Config(
        text_config=text, vision_config=vision, boi_token_index=4, image_token_index=5, eoi_token_index=6
    )
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 896, "width": 896}), words)
    save(folder, "Gemma3", config, processor, "<image>")


def llava_onevision_0_5b(folder):
    """vLLM 0.36 has no encoder graphs for it. Its context is doubled, since eight images take 58,000 tokens."""
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 26, "num_attention_heads": 16}
    vision = hf.SiglipVisionConfig(**sizes, patch_size=14, image_size=384, vision_use_head=False)
    text = hf.Qwen2Config(**decoder(896, 4864, 24, 14, 2, vocab_size=152000, tie_word_embeddings=True))
    text.max_position_embeddings = 65536
    grids, square = [[384 * a, 384 * b] for a in range(1, 7) for b in range(1, 7)], {"height": 384, "width": 384}
    config = hf.LlavaOnevisionConfig(
        text_config=text, vision_config=vision, image_token_index=4, video_token_index=5, image_grid_pinpoints=grids
    )
    processor = hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(size=square, image_grid_pinpoints=grids),
        video_processor=hf.LlavaOnevisionVideoProcessor(size=square),
        tokenizer=tokenizer(["<image>", "<video>"]),
        num_image_tokens=729,
        vision_feature_select_strategy="full",
    )
    save(folder, "LlavaOnevision", config, processor, "<image>")


def deepseek_vl2_tiny(folder):
    """It needs vLLM installed."""
    deepseek_vl2(folder)
    (folder / "model.safetensors").unlink()
    experts = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 896}
    routing = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "topk_method": "greedy"}
    for name in ("config.json", "processor_config.json"):
        config = json.loads((folder / name).read_text())
        config["candidate_resolutions"] = [[384 * a, 384 * b] for a in range(1, 10) for b in range(1, 9 // a + 1)]
        if name == "config.json":
            config["language_config"].update(decoder(1280, 6848, 12, 10, 10, vocab_size=129280), **experts, **routing)
            config["projector_config"]["n_embed"] = 1280
        (folder / name).write_text(json.dumps(config))


if __name__ == "__main__":
    for model in qwen2_5_vl_7b, qwen3_vl_4b, gemma3_4b, llava_onevision_0_5b, deepseek_vl2_tiny:
        if model.__name__ in sys.argv[2:] or not sys.argv[2:]:
            Path(sys.argv[1], model.__name__).mkdir(parents=True, exist_ok=True)
            model(Path(sys.argv[1], model.__name__))
