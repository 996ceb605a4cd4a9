"""Language models start at TP sizes that do not divide their counts, and answer as Hugging Face does."""

import functools

import pytest
import torch
from padded_models import decoder, heads
from safetensors.torch import load_file, save_file
from support import OFF

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks

PROMPTS = [Prompt("Once upon a time"), Prompt("1, 2, 3,")]
SMALL_CACHE = {"VLM_TP_HARNESS_KV_MB": "64"}


def _save(folder, kind, queries, kv_heads, width):
    torch.manual_seed(0)
    decoder(kind, folder, **heads(queries, kv_heads, intermediate_size=width, hidden_size=64 * queries))
    return runners.generate_with_hf(str(folder), {}, PROMPTS)


def _engine_args(folder):
    return {"model": str(folder), "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}


def saved(folder, *counts):
    """The engine's arguments, and Hugging Face's answers."""
    wanted = process.call(_save, folder, *counts, env=OFF).value
    return _engine_args(folder), wanted


def _generate(args):
    llm = runners.start_engine(args)
    engine = llm.llm_engine
    config = getattr(engine, "vllm_config", engine).model_config.hf_config
    return runners.ask(llm, PROMPTS), config.num_attention_heads


def generate(args, tp, env=None):
    return process.call(
        _generate, {**args, "tensor_parallel_size": tp}, env={**SMALL_CACHE, **(env or {})}, timeout=300
    )


@pytest.mark.vllm("0.9.2", "newest")
def test_biases_and_a_derived_head_width(tmp_path):
    args, wanted = saved(tmp_path, "Qwen2", 9, 3, 101)
    finished = generate(args, 2)
    answers, queries = finished.value
    compare_logprobs(wanted, answers)
    assert queries == 9 and "query heads 9 to 12, KV heads 3 to 4, MLP width 101 to 112" in finished.log
    with pytest.raises(RunFailed, match="must be divisible"):
        generate(args, 2, OFF)


@pytest.mark.parametrize(
    "counts, tp",
    [
        pytest.param(("Qwen3", 5, 1, 100), 3, id="repeated KV heads with norms, on vLLM's own class"),
        pytest.param(("Mistral", 3, 1, 101), 2, id="on the oldest release", marks=pytest.mark.vllm("0.5.4")),
        pytest.param(("Phi3", 6, 3, 64), 2, id="KV heads alone, in a fused checkpoint"),
    ],
)
def test_other_counts(counts, tp, tmp_path):
    args, wanted = saved(tmp_path, *counts)
    compare_logprobs(wanted, generate(args, tp).value[0])


MISTRALS_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.": "attention.w",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "_proj": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def _rename_as_mistral_does(folder):
    """Its queries and keys also interleave the two halves of each head."""
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        stored[functools.reduce(lambda own, pair: own.replace(*pair), MISTRALS_NAMES.items(), name)] = tensor
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "consolidated.safetensors")


def test_mistrals_own_weight_names(tmp_path):
    args, wanted = saved(tmp_path, "Mistral", 3, 1, 101)
    _rename_as_mistral_does(tmp_path)
    compare_logprobs(wanted, generate({**args, "config_format": "hf", "tokenizer_mode": "hf"}, 2).value[0])


def _nvlms_widths(folder):
    from architectures import checkpoint, recipes
    from vllm.model_executor.models.nvlm_d import NVLM_D_Model

    recipe = recipes.recipe_of("NVLM_D")
    text = {**recipe.config["text_config"], "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 96}
    recipe = recipe._replace(config={**recipe.config, "text_config": text})
    checkpoint.write("NVLM_D", recipe, NVLM_D_Model, folder)
    return on_ranks(3, _mlp_widths, {"model": str(folder), "dtype": "float32", "load_format": "dummy"})


def _mlp_widths(args):
    with model_level.loaded(args) as model:
        return model.mlp1[1].out_features, model.language_model.model.layers[0].mlp.down_proj.input_size


def test_a_projector_that_is_as_wide_as_the_decoders_mlp_is_not_padded(tmp_path):
    assert process.call(_nvlms_widths, tmp_path, timeout=120).value == [(104, 120)] * 3


def _save_gemma4(folder):
    """As in the 31B, a global layer has wider heads than a sliding one, and fewer KV heads."""
    torch.manual_seed(0)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
    counts = heads(4, 4, head_dim=64, global_head_dim=128, num_global_key_value_heads=2, attention_k_eq_v=True)
    decoder("Gemma4Text", folder, **layers, **counts)
    return _engine_args(folder)


def test_counts_that_vary_by_layer(tmp_path):
    args = process.call(_save_gemma4, tmp_path, env=OFF).value
    compare_logprobs(generate(args, 1, OFF).value[0], generate(args, 2, {"VLM_TP_PATCH_STRICT": "1"}).value[0])
