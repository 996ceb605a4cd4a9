"""On stock vLLM, the stand-in's experts and linear attention are right, and quantized layers build as on CUDA."""

import pytest
import torch
from quantized import FORMATS, FP8, dequantize, dequantize_files, quantize, quantize_files, use_plain_kernels
from support import OFF

from vlm_tp_patch.harness import Prompt, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.checkpoints import own_models
from vlm_tp_patch.harness.ranks import on_ranks

pytestmark = pytest.mark.slow

ENV = {**OFF, **CASES["own-qwen3.5"].env}
LIMITS = {"max_model_len": 512, "max_num_seqs": 2, "limit_mm_per_prompt": {"image": 3, "video": 0}}
SCHEMES = {**{name: scheme for name, scheme in FORMATS.items() if not scheme.get("desc_act")}, "fp8": FP8}
MODELS = {
    "Qwen3-VL-MoE": (own_models.qwen3_vl_moe, {}),
    "square experts": (own_models.qwen3_vl_moe, {"moe_intermediate_size": 128}),
    "Qwen3.5": (own_models.qwen3_5, {}),
    "Qwen3.5-MoE": (own_models.qwen3_5, {"num_experts": 4}),
}


def call(function, *args):
    return process.call(function, *args, env=ENV, timeout=200).value


def _save(folder, build, changes):
    torch.manual_seed(0)
    build(folder, **changes)


@pytest.mark.parametrize("model", MODELS)
def test_the_answers_are_hugging_faces(model, tmp_path):
    call(_save, tmp_path, *MODELS[model])
    prompts = [*CASES["own-qwen3.5"].prompts(), Prompt("a"), *(Prompt("Once upon a time " * 14 + end) for end in "ab")]
    wanted = call(runners.generate_with_hf, str(tmp_path), {}, prompts)
    layouts = [{"max_num_batched_tokens": 48, "enable_prefix_caching": True}, {"tensor_parallel_size": 2}]
    layouts += [{"tensor_parallel_size": 2, "enable_expert_parallel": True}] * ("MoE" in model)
    for layout in layouts:
        args = {"model": str(tmp_path), "dtype": "float32", **LIMITS, **layout}
        compare_logprobs(wanted, call(runners.generate, args, prompts), tolerance=1e-4)


def _error_of_experts(activation, name_in_transformers):
    import transformers as hf
    from cpu_standin.experts import run_experts
    from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextExperts

    config = hf.Qwen3VLMoeTextConfig(hidden_size=8, moe_intermediate_size=5, hidden_act=name_in_transformers)
    experts, x = Qwen3VLMoeTextExperts(config), torch.randn(7, 8)
    w13, w2 = (param.data.normal_() for param in (experts.gate_up_proj, experts.down_proj))
    weights, ids = torch.rand(7, len(w13)).topk(2)
    return (run_experts(x, w13, w2, weights, ids, activation) - experts(x, ids, weights)).abs().max().item()


@pytest.mark.parametrize("names", [("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_experts_with_gelu(names):
    assert call(_error_of_experts, *names) < 1e-4


def _save_quantized(folder, name, width):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 256}
    _save(folder, own_models.qwen3_5, {"moe_intermediate_size": width, **sizes})
    quantize_files(folder, SCHEMES[name])
    return {"model": str(folder), "dtype": "float16", **LIMITS}


def _why_they_stop(models):
    found = {}
    for name, args in models.items():
        with pytest.raises((ValueError, NotImplementedError)) as raised, model_level.loaded(args):
            pass
        found[name] = str(raised.value)
    return found


def test_quantized_experts_build_as_on_cuda_and_do_not_run(tmp_path):
    """A shard is a group and a half. vLLM halves the groups of AWQ, GPTQ and FP8, but not of compressed-tensors."""
    models = {name: call(_save_quantized, tmp_path / name, name, 384) for name in SCHEMES}
    found, _ = call(on_ranks, 2, _why_they_stop, models)
    for name, message in found.items():
        is_cut = name in ("ct-w4a16", "ct-w4a16-asym", "ct-fp8-block")
        assert ("divisible" if is_cut else "can build this quantized layer but not run it") in message, name


def _generate_plainly(args, prompts):
    use_plain_kernels()
    return runners.generate(args, prompts)


@pytest.mark.parametrize("name", SCHEMES)
def test_plain_kernels_give_the_answers_of_the_dequantized_weights(name, tmp_path):
    args, prompts = call(_save_quantized, tmp_path / name, name, 256), [Prompt("Once upon a time")]
    dequantize_files(tmp_path / name, tmp_path / "floats")
    wanted = call(runners.generate, {**args, "model": str(tmp_path / "floats"), "dtype": "float32"}, prompts)
    compare_logprobs(wanted, call(_generate_plainly, args, prompts), tolerance=0.02, near_tie=0.02)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("ct-")])
def test_compressed_tensors_reads_the_same_weights(name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config, weight = QuantizationConfig.model_validate(FORMATS[name]), torch.randn(256, 384)
    stored = quantize(weight, FORMATS[name], torch.float32)
    theirs = BaseCompressor.get_value_from_registry(config.format).decompress(stored, config.config_groups["group_0"])
    torch.testing.assert_close(theirs["weight"], dequantize(stored, FORMATS[name]))
    assert (theirs["weight"] - weight).norm() < 0.25 * weight.norm()
