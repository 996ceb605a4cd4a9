"""Quantized models start at TP sizes that would cut their groups or their tower. Plain torch stands in for kernels."""

import re

import pytest
import torch
import torch.nn.functional as F
from quantized import FORMATS, FP8, dequantize, prompts_for_llava, save_decoder, save_llava, use_plain_kernels
from safetensors.torch import load_file
from support import OFF, towers_of
from transformers import AutoConfig

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.telemetry.records import CallRecord

SMALL_CACHE = {"VLM_TP_HARNESS_KV_MB": "64"}
both_releases = pytest.mark.vllm("0.9.2", "newest")


def _generate(args, prompts):
    use_plain_kernels()
    return runners.generate(args, prompts)


def generate(args, tp, prompts, env=None):
    job = _generate, {**args, "tensor_parallel_size": tp}, prompts
    return process.call(*job, env={**SMALL_CACHE, **(env or {})}, timeout=300)


def attention(q, k, v):
    q, k, v = (own.float().unflatten(-1, (-1, 128)).transpose(0, 1) for own in (q, k, v))
    k, v = (own.repeat_interleave(len(q) // len(k), 0) for own in (k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)


def _by_the_checkpoint(folder, scheme, x, config):
    """The first layer's MLP, and its attention without positions."""
    stored = load_file(f"{folder}/model.safetensors")

    def project(x, *names):
        layers = [f"model.layers.0.{name}_proj." for name in names]
        tensors = [{key[len(own) :]: stored[key] for key in stored if key.startswith(own)} for own in layers]
        outputs = [x @ dequantize(own, scheme).T + own.get("bias", 0) for own in tensors if own]
        return torch.cat(outputs, -1)

    gate, up = project(x, "mlp.gate", "mlp.up", "mlp.gate_up").chunk(2, -1)
    qkv = project(x, *(f"self_attn.{name}" for name in ("q", "k", "v", "qkv")))
    sizes = [128 * config.num_attention_heads, *[128 * config.num_key_value_heads] * 2]
    return project(F.silu(gate) * up, "mlp.down"), project(attention(*qkv.split(sizes, -1)), "self_attn.o")


def _output(layer, x):
    output = layer(x)
    return output[0] if isinstance(output, tuple) else output


def _errors(cases):
    """For each case this rank's MLP width, and the larger error of its MLP and its attention; or what was raised."""
    use_plain_kernels()
    found = {}
    for name, (args, scheme) in cases.items():
        try:
            with model_level.loaded(args) as model:
                torch.manual_seed(0)
                layer, config = model.model.layers[0], AutoConfig.from_pretrained(args["model"])
                x, own = torch.randn(5, config.hidden_size).half(), layer.self_attn
                heads = attention(*_output(own.qkv_proj, x).split(own.qkv_proj.output_partition_sizes, -1))
                got = layer.mlp(x), _output(own.o_proj, heads.half())
        except (AssertionError, ValueError) as error:
            found[name] = str(error)
            continue
        wanted = _by_the_checkpoint(args["model"], scheme, x.float(), config)
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(got, wanted))
        found[name] = layer.mlp.down_proj.input_size_per_partition, error
    return found


def _save_cases(folder):
    awq, cases = FORMATS["awq"], {}

    def add(name, scheme, **options):
        cases[name] = save_decoder(folder / name, scheme, **options), scheme

    for name in "awq", "gptq", "fp8-block", "ct-w4a16":
        add(name, FORMATS[name])
        add(f"{name} heads", FORMATS[name], heads=3, kv_heads=1)
    add("one scale for a tensor", FP8, heads=3, kv_heads=1)
    add("a scale for each channel", FORMATS["ct-fp8-channel"], heads=3, kv_heads=1)
    add("fused", FORMATS["gptq"], heads=3, kv_heads=3, kind="Phi3")
    add("fits", {**awq, "group_size": 64})
    add("plain MLP", {**awq, "modules_to_not_convert": ["mlp"]}, layers="attn.._proj$")
    return cases


@both_releases
def test_each_format_is_padded_only_where_stock_stops(tmp_path):
    cases = process.call(_save_cases, tmp_path, env=OFF).value
    for found in process.call(on_ranks, 2, _errors, cases, timeout=300).value:
        for name, outcome in found.items():
            fits = name in ("fits", "plain MLP") or "scale" in name
            assert outcome[0] == (192 if fits else 256) and outcome[1] < 3e-3, (name, outcome)


@pytest.mark.vllm("0.9.2")
def test_awq_with_three_groups_gives_the_tokens_of_one_rank(tmp_path):
    args = process.call(save_decoder, tmp_path, FORMATS["awq"], env=OFF).value
    prompts = [Prompt("Once upon a time"), Prompt("1, 2, 3,")]
    finished = generate(args, 2, prompts)
    compare_logprobs(generate(args, 1, prompts, OFF).value, finished.value, tolerance=0.02)
    assert "MLP width 384 to 512" in finished.log
    with pytest.raises(RunFailed, match="not aligned with the quantized weight shape"):
        process.call(on_ranks, 2, _load, args, env=OFF, timeout=120)


@pytest.mark.vllm("0.9.2")
def test_activation_order_is_not_padded(tmp_path):
    args = process.call(save_decoder, tmp_path, FORMATS["gptq-act-order"], env=OFF).value
    with pytest.raises(RunFailed) as failure:
        process.call(on_ranks, 2, _load, args, timeout=120)
    assert "can't pad it, because its quantization has activation order" in failure.value.log


def _load_with_a_kernel_that_is_wrong_on_shards(args):
    """As Marlin is on a GPU, where tests/gpu has it: it takes a shard's inputs to lie in whole groups."""
    import quantized

    def in_whole_groups(tensors, scheme, stock=quantized.dequantize):
        is_shard = len(tensors["g_idx"]) < len(tensors["scales"]) * scheme["group_size"]
        return stock(tensors, {**scheme, "desc_act": not is_shard})

    quantized.dequantize = in_whole_groups
    _load(args)


@pytest.mark.vllm("0.9.2")
def test_activation_order_starts_only_on_a_kernel_that_is_right_on_a_shard(tmp_path):
    args = process.call(save_decoder, tmp_path, FORMATS["gptq-act-order"], 2, 2, 512, env=OFF).value
    process.call(on_ranks, 2, _load, args, env={"VLM_TP_PATCH_STRICT": "1"}, timeout=120)
    with pytest.raises(RunFailed, match=r"activation order .* off by \d+% on a shard of model.layers"):
        process.call(on_ranks, 2, _load_with_a_kernel_that_is_wrong_on_shards, args, timeout=120)


def _load(args):
    use_plain_kernels()
    with model_level.loaded(args):
        pass


def _messages(cases):
    found = {}
    for name, args in cases.items():
        with pytest.raises(ValueError) as raised:
            _load(args)
        found[name] = str(raised.value)
    return found


def _save_unfit(folder):
    gptq = FORMATS["gptq"]
    return {
        "changed the output": save_decoder(folder / "a", FORMATS["ct-w8a16-channel"], heads=3, kv_heads=1),
        "groups lie across": save_decoder(folder / "b", gptq, heads=6, width=256, head_dim=64),
        "LoRA": {**save_decoder(folder / "c", gptq), "enable_lora": True},
    }


def test_what_cannot_be_padded_is_refused_before_weights_load(tmp_path):
    """With GPTQ, stock builds such layers."""
    cases = process.call(_save_unfit, tmp_path, env=OFF).value
    found, _ = process.call(on_ranks, 2, _messages, cases, timeout=120).value
    wanted = [("3 query heads", "1, 3."), ("6 query heads of width 64", "1."), ("MLP width of 384", "1.")]
    for (reason, message), (count, sizes) in zip(found.items(), wanted):
        assert reason in message and count in message and f"fit its counts: {sizes}" in message


def test_an_fp8_tower_with_three_heads_stays_whole_and_shares_images(tmp_path):
    args, prompts = process.call(save_llava, tmp_path, env=OFF).value, prompts_for_llava()
    args["max_num_seqs"] = 1  # so that there is a call after the first, which runs unsplit
    finished = generate(args, 2, prompts)
    compare_logprobs(generate(args, 1, prompts, OFF).value, finished.value, tolerance=0.02)
    assert {plan.mode for plan in towers_of(finished)} == {"data"}
    assert any(call.local_items < call.items for call in finished.records if isinstance(call, CallRecord))
    with pytest.raises(RunFailed, match="3 is not divisible by 2"):
        process.call(on_ranks, 2, _load, args, env=OFF, timeout=120)


def _shards(models):
    """Over how many ranks each model's tower has its attention."""
    use_plain_kernels()
    found = []
    for args in models:
        with model_level.loaded(args) as model:
            layers = [layer for name, layer in model.named_modules() if re.search(r"vision.*(qkv|out)_proj$", name)]
            found.append({layer.tp_size for layer in layers})
    return found


def _save_towers(folder):
    return [save_llava(folder / "fits", FP8, 2), save_llava(folder / "cut", FORMATS["gptq"], 6)]


def test_a_tower_is_whole_only_if_stock_cannot_shard_it(tmp_path):
    """Stock builds the second without an error, though a rank has a group and a half."""
    models = process.call(_save_towers, tmp_path, env=OFF).value
    assert process.call(on_ranks, 2, _shards, models, timeout=120).value == [[{2}, {1}]] * 2
