"""vLLM's own towers on a release that neither marks them nor has an encoder runner."""

import json

import pytest
import torch
from fixed_rates import with_link
from support import OFF

from vlm_tp_patch.harness import Prompt, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.harness.ranks import on_ranks

pytestmark = pytest.mark.vllm("0.9.2")
SMALL_CACHE = {"VLM_TP_HARNESS_KV_MB": "64"}
THIRDS = {"hidden_size": 384, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 6}


class Counting:
    """Counts the tokens that pass through a tower's last linear layer."""

    def watch(self, tower):
        *_, layer = (own for own in self.get_model().get_submodule(tower).modules() if "Linear" in type(own).__name__)
        layer.register_forward_pre_hook(lambda _, x: self.tokens.append(x[0].shape[:-1].numel()))
        self.tokens = []

    def counted(self):
        total, self.tokens = sum(self.tokens), []
        return total

    @torch.inference_mode()
    def profile_as_on_a_gpu(self):
        self.model_runner.profile_run()


def _serve(args, tower, prompts, profiles):
    """Each prompt's answer, and the tokens that each rank's tower saw for it."""
    llm = runners.start_engine({**args, "worker_extension_cls": f"{__name__}.Counting"})
    if profiles:
        llm.collective_rpc("profile_as_on_a_gpu")
    llm.collective_rpc("watch", args=(tower,))
    return list(zip(*((runners.ask(llm, [prompt], 4)[0], llm.collective_rpc("counted")) for prompt in prompts)))


def arguments(folder, tp=2, **limits):
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 512, "max_num_seqs": 2}
    limits = {"limit_mm_per_prompt": {"image": 3, **limits}}
    return {"model": str(folder), "dtype": "float32", "tensor_parallel_size": tp, **sizes, **limits}


def beside_stock(args, tower, prompts, env=None, profiles=False):
    """The patched run's log, and for each prompt its ranks' parts of the tokens that stock's tower sees."""
    stock = process.call(_serve, {**args, "tensor_parallel_size": 1}, tower, prompts, False, env={**SMALL_CACHE, **OFF})
    run = process.call(with_link, "free", _serve, args, tower, prompts, profiles, env={**SMALL_CACHE, **(env or {})})
    compare_logprobs(stock.value[0], run.value[0])
    return run.log, [[own / theirs[0] for own in ours] for ours, theirs in zip(run.value[1], stock.value[1])]


def prompts_of(placeholder, *sizes_of_each):
    return [
        Prompt(placeholder * len(sizes), [pattern(*size, 10 * number + n) for n, size in enumerate(sizes)])
        for number, sizes in enumerate(sizes_of_each)
    ]


def saved(save, folder):
    torch.manual_seed(0)
    save(folder)
    return folder


def _qwen(folder):
    import transformers as hf

    from vlm_tp_patch.harness.checkpoints.common import TEXT, roughen
    from vlm_tp_patch.harness.checkpoints.own_models import QWEN_TOKEN_IDS, qwen_tokenizer

    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 84, "num_heads": 2, "fullatt_block_indexes": [1]}
    config = hf.Qwen2_5_VLConfig(
        vision_config={**vision, "out_hidden_size": TEXT["hidden_size"]},
        rope_scaling={"type": "mrope", "mrope_section": [12, 10, 10]},
        hidden_act="silu",
        rms_norm_eps=1e-6,
        tie_word_embeddings=False,
        **TEXT,
        **QWEN_TOKEN_IDS,
    )
    roughen(hf.Qwen2_5_VLForConditionalGeneration(config)).save_pretrained(folder)
    words = qwen_tokenizer()
    words = hf.Qwen2TokenizerFast(tokenizer_object=words.backend_tokenizer, **words.special_tokens_map)
    size = {"min_pixels": 56 * 56, "max_pixels": 224 * 224}
    pixels, frames = hf.Qwen2VLImageProcessor(**size), hf.Qwen2VLVideoProcessor(**size)
    hf.Qwen2_5_VLProcessor(pixels, words, frames).save_pretrained(folder)


def test_qwen2_5_vl_shares_images_where_that_pays(tmp_path):
    """The profiling run is the first call. The first that is shared is held against stock's, on an image a rank."""
    small, wide = (56, 56), (112, 56)
    sizes = [small, small], [small, wide, small], [small], [(224, 224), small]
    prompts = prompts_of("<|vision_start|><|image_pad|><|vision_end|>", *sizes)
    log, parts = beside_stock(arguments(saved(_qwen, tmp_path), video=0), "visual", prompts, profiles=True)
    assert parts == [[1.5, 1.5], [0.5, 0.5], [1, 1], [1, 1]]
    assert "TP=2: shares out the items of visual where that is faster" in log


def _siglip_llava(folder):
    """Of its 81 positions, padded for three ranks, the first holds 64, the second 17 and the third none."""
    import transformers as hf

    from vlm_tp_patch.harness.checkpoints.common import IMAGE_TOKEN_ID, TEXT, roughen, tokenizer

    vision = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = hf.LlavaConfig(
        vision_config=hf.SiglipVisionConfig(**vision, image_size=126, patch_size=14, vision_use_head=False),
        text_config=hf.LlamaConfig(**{**TEXT, **THIRDS}, architectures=["LlamaForCausalLM"]),
        image_token_index=IMAGE_TOKEN_ID,
        vision_feature_select_strategy="full",
    )
    roughen(hf.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    pixels = hf.SiglipImageProcessor(size={"height": 126, "width": 126})
    hf.LlavaProcessor(pixels, tokenizer(), patch_size=14, vision_feature_select_strategy="full").save_pretrained(folder)


def test_siglips_position_embedding_is_borrowed_and_data_mode_borrows_too(tmp_path):
    prompts = prompts_of("<image>", *[[(64, 64)] * 3] * 3)
    args = arguments(saved(_siglip_llava, tmp_path), tp=3)
    log, parts = beside_stock(args, "vision_tower", prompts, {"VLM_TP_PATCH_MODE": "data"})
    assert parts == [[1] * 3, [4 / 3] * 3, [1 / 3] * 3]
    assert "shares out the items of vision_tower, multi_modal_projector where that is faster" in log


def _skywork(folder):
    """InternVL's design, with a configuration that needs no remote code."""
    from vlm_tp_patch.harness.checkpoints.common import llama, roughen, save, tokenizer

    nn, width, language = torch.nn, 48, llama(**THIRDS)
    vision = {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 3}
    vision.update(image_size=56, patch_size=14, qkv_bias=True, qk_normalization=False, norm_type="layer_norm")
    vision.update(hidden_act="gelu", layer_norm_eps=1e-6, initializer_factor=1.0)
    config = {"model_type": "skywork_chat", "architectures": ["SkyworkR1VChatModel"], "vision_config": vision}
    config.update(llm_config={**language.config.to_dict(), "architectures": ["LlamaForCausalLM"]})
    config.update(select_layer=-1, ps_version="v2", max_dynamic_patch=1)
    block = {"attn.qkv.": (width, 3 * width), "attn.proj.": (width, width), "mlp.fc1.": (width, 96)}
    block = {name: nn.Linear(*sizes) for name, sizes in {**block, "mlp.fc2.": (96, width)}.items()}
    block.update({"norm1.": nn.LayerNorm(width), "norm2.": nn.LayerNorm(width)})
    block.update(ls1=torch.ones(width), ls2=torch.ones(width))
    stem = {"class_embedding": torch.randn(1, 1, width), "position_embedding": torch.randn(1, 17, width)}
    stem["patch_embedding."] = nn.Conv2d(3, width, 14, 14)
    projector = nn.Sequential(nn.LayerNorm(4 * width), nn.Linear(4 * width, 384), nn.GELU(), nn.Linear(384, 384))
    parts = {f"vision_model.encoder.layers.0.{name}": part for name, part in block.items()}
    parts.update({f"vision_model.embeddings.{name}": part for name, part in stem.items()})
    save(folder, config, {**parts, "mlp1.": roughen(projector), "language_model.": language})
    tokenizer(["<image>", "<IMG_CONTEXT>", "<img>", "</img>"]).save_pretrained(folder)


def test_an_idle_rank_knows_the_image_token_that_the_encoder_call_sets(tmp_path):
    prompts = prompts_of("<image>", *[[(56, 56)] * count for count in (3, 2, 2)])
    _, parts = beside_stock(arguments(saved(_skywork, tmp_path), tp=3), "vision_model", prompts)
    assert parts == [[1, 1, 1], [1.5, 1.5, 1], [0.5, 0.5, 0]]


def _tarsier(folder):
    from vlm_tp_patch.harness.checkpoints.transformers_models import llava

    llava(folder, architectures=["LlamaForCausalLM"])
    config = json.loads((folder / "config.json").read_text())
    config.update(architectures=["TarsierForConditionalGeneration"], image_newline_idx=300, image_new_idx=20)
    (folder / "config.json").write_text(json.dumps(config))


def test_an_encoder_that_needs_the_language_models_embedding_shares_only_its_towers_call(tmp_path):
    prompts = prompts_of("<image>", *[[(56, 56)] * 2] * 3)
    log, parts = beside_stock(arguments(saved(_tarsier, tmp_path)), "vision_tower", prompts)
    assert parts[2] == [0.5, 0.5]
    assert "every image runs as on stock, because it calls a collective" in log


def _build(args):
    with model_level.loaded({**args, "load_format": "dummy"}):
        pass


def test_the_v0_engine_runs_as_stock_and_says_why(tmp_path):
    run = process.call(on_ranks, 2, _build, arguments(saved(_tarsier, tmp_path)), env={"VLLM_USE_V1": "0"})
    assert "own-towers shares no items: the V0 engine" in run.log
