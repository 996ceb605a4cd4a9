"""Beside vLLM's other features the shim is right, or steps aside and says why."""

import json
import re
import shutil

import pytest
import torch
import work
from safetensors.torch import save_file
from support import OFF, call, engine_args, generate, reference, smolvlm, towers_of
from sweep.compare import difference

import vlm_tp_patch
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.harness import RunFailed, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.ranks import on_ranks

TIMM, BACKEND = "deepseek-vl2", "llava-onevision"
WEIGHTS = {"VLM_TP_PATCH_MODE": "weights"}


def _describe(args):
    """What became of the towers when vLLM built and loaded the model."""
    with model_level.loaded(args) as model:
        modes = [tower.plan.mode for tower in map(tower_of, model.modules()) if tower]
        return modes, " | ".join(record.reason for record in vlm_tp_patch.status() if record.state == "applied")


def describe(name, env=WEIGHTS, **changes):
    first, second = call(name, on_ranks, 2, _describe, engine_args(name, **changes), env=env).value
    assert first == second
    return first


@pytest.mark.parametrize("case", [TIMM, pytest.param(BACKEND, marks=pytest.mark.slow)])
def test_pipeline_parallelism(case, tmp_path):
    job = work.counting, work.generate, engine_args(case, pipeline_parallel_size=2), CASES[case].prompts()
    compare_logprobs(reference(case), call(case, *job, env={**WEIGHTS, "WORK": f"{tmp_path}/work"}).value)
    work.assert_divided(tmp_path / "work", case, "weights")


@pytest.mark.parametrize("case", [TIMM, pytest.param(BACKEND, marks=pytest.mark.slow)])
def test_the_default_mode_divides_the_odd_tile_on_a_fast_link(case, tmp_path):
    job = work.counting, work.generate, engine_args(case, max_num_seqs=1), CASES[case].prompts()
    compare_logprobs(reference(case), call(case, *job, env={"LINK": "free", "WORK": f"{tmp_path}/work"}).value)
    work.assert_tokens_are_divided(tmp_path / "work", case)


@pytest.mark.parametrize("case", [TIMM, BACKEND])
def test_an_image_limit_of_0(case):
    limits = dict.fromkeys(engine_args(case)["limit_mm_per_prompt"], 0)
    finished = generate(case, env=WEIGHTS, prompts=CASES[case].prompts()[:1], limit_mm_per_prompt=limits)
    compare_logprobs(reference(case)[:1], finished.value)
    assert "vLLM does not run" in finished.log and not towers_of(finished)


@pytest.mark.parametrize("case", [TIMM, BACKEND])
def test_dummy_weights(case):
    modes, _ = describe(case, load_format="dummy")
    assert set(modes) == {"weights"}


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"compilation_config": {"cudagraph_mm_encoder": True}}, "its own CUDA graphs"),
        ({"compilation_config": {"compile_mm_encoder": True}}, "compiles the encoder"),
    ],
)
def test_it_steps_aside_for_vllms_own_encoder_graphs(changes, reason):
    modes, notes = describe(TIMM, **changes)
    assert modes == [] and reason in notes


def test_it_steps_aside_for_batch_invariance():
    modes, notes = describe(TIMM, {"VLLM_BATCH_INVARIANT": "1"})
    assert modes == [] and "VLLM_BATCH_INVARIANT" in notes


def _hidden_states(args):
    pixels = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    with model_level.loaded(args) as model:
        return model.model.vision_tower(pixels, output_hidden_states=True).hidden_states


def test_every_hidden_state_is_stocks():
    case = "llava-3-heads"
    [wanted] = call(case, on_ranks, 1, _hidden_states, engine_args(case), env=OFF).value
    for states in call(case, on_ranks, 2, _hidden_states, engine_args(case)).value:
        assert difference(states, wanted) is None and len(states) == 4


def test_stock_cannot_pad_smolvlms_vocabulary_for_three_ranks():
    """test_serve.py runs it with the shim."""
    args = {"model": smolvlm(), "model_impl": "transformers", "load_format": "dummy", "dtype": "float32"}
    with pytest.raises(RunFailed, match="49280 is not divisible by 3"):
        process.call(on_ranks, 3, _describe, args, env=OFF)


def _encoder_mode(args):
    return runners.engine_config(args).model_config.multimodal_config.mm_encoder_tp_mode


@pytest.mark.parametrize("case", [TIMM, "openvla", BACKEND])
def test_vllms_option_for_data_mode_is_honoured(case):
    args = engine_args(case, mm_encoder_tp_mode="data")
    assert [call(case, _encoder_mode, args, env=env).value for env in (OFF, {}, OFF)] == ["weights", "data", "weights"]


def quantized(case, folder, ignore):
    """A copy of the case's checkpoint whose linear layers are declared as FP8, but for those in `ignore`."""
    shutil.copytree(engine_args(case)["model"], folder, dirs_exist_ok=True)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    inputs = {**weights, "strategy": "token", "dynamic": True}
    groups = {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": {**scheme, "ignore": ignore}}))
    return str(folder)


def test_a_quantized_checkpoint_with_the_tower_on_its_ignore_list(tmp_path):
    """The list has full names, so the tower counts as unquantized only if its layers are asked for by those."""
    ignore = [r"re:^model\.vision_tower\..*", r"re:^model\.multi_modal_projector\..*", "lm_head"]
    options = {"load_format": "dummy", "dtype": "bfloat16"}
    modes, _ = describe(BACKEND, model=quantized(BACKEND, tmp_path, ignore), **options)
    assert set(modes) == {"weights"}
    modes, notes = describe(BACKEND, model=quantized(BACKEND, tmp_path, ["lm_head"]), **options)
    assert modes == [] and re.search(r"as stock builds it: model\.vision_tower\S+ is quantized", notes)


def test_a_quantized_checkpoint_with_a_timm_tower(tmp_path):
    folder = quantized(TIMM, tmp_path, ["re:.*lm_head"])
    assert describe(TIMM, model=folder, load_format="dummy", dtype="bfloat16")[0] == ["weights"]


def _with_lora(args, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    llm, prompt = runners.start_engine({**args, "enable_lora": True}), CASES[BACKEND].prompts()[1]
    request = {"prompt": prompt.text, "multi_modal_data": {"image": prompt.images[0]}}
    sampling = SamplingParams(temperature=0, max_tokens=8)
    outputs = [llm.generate(request, sampling, lora_request=lora)[0] for lora in (None, LoRARequest("a", 1, adapter))]
    return [list(output.outputs[0].token_ids) for output in outputs]


def test_a_lora_adapter(tmp_path):
    torch.manual_seed(0)
    layer = "base_model.model.model.language_model.layers.0.self_attn.o_proj"
    parts = {f"{layer}.lora_A.weight": torch.randn(8, 256) / 8, f"{layer}.lora_B.weight": torch.randn(256, 8)}
    save_file(parts, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    stock = call(BACKEND, _with_lora, engine_args(BACKEND, 1), str(tmp_path), env=OFF).value
    patched = call(BACKEND, _with_lora, engine_args(BACKEND), str(tmp_path))
    assert patched.value == stock and stock[0] != stock[1]
    assert "LoRA needs vLLM's own layers" in patched.log and not towers_of(patched)


def _embeddings(args):
    from vllm import SamplingParams

    embeds = torch.randn(1, 5, 256, generator=torch.Generator().manual_seed(0))
    prompts = [
        {"prompt": "<image>What is this?", "multi_modal_data": {"image": image}}
        for image in (embeds, CASES[TIMM].prompts()[1].images[0])
    ]
    llm, sampling = runners.start_engine(args), SamplingParams(temperature=0, max_tokens=8)
    return [list(llm.generate(prompt, sampling)[0].outputs[0].token_ids) for prompt in prompts]


def test_precomputed_embeddings():
    stock = call(TIMM, _embeddings, engine_args(TIMM, 1, enable_mm_embeds=True), env=OFF).value
    assert call(TIMM, _embeddings, engine_args(TIMM, enable_mm_embeds=True)).value == stock
    assert stock[0] != stock[1] == reference(TIMM)[1].token_ids


def _save_shards(args, folder):
    runners.start_engine(args).llm_engine.engine_core.save_sharded_state(folder)


def test_sharded_state(tmp_path):
    folder = shutil.copytree(engine_args(TIMM)["model"], tmp_path / "shards", ignore=lambda *_: ["model.safetensors"])
    with pytest.raises(RunFailed, match="Save it with VLM_TP_PATCH=0"):
        call(TIMM, _save_shards, engine_args(TIMM), str(folder))
    call(TIMM, _save_shards, engine_args(TIMM), str(folder), env=OFF)
    finished = generate(TIMM, model=str(folder), load_format="sharded_state", mm_encoder_tp_mode="data")
    compare_logprobs(reference(TIMM), finished.value)
    assert "load format sharded_state holds weights in stock's layout" in finished.log


def forget(model):
    for param in model.parameters():
        param.data.fill_(0.01)


def _reload(args, prompts):
    llm = runners.start_engine({**args, "enable_prefix_caching": False, "mm_processor_cache_gb": 0})
    llm.apply_model(forget)
    llm.collective_rpc("reload_weights")
    return runners.ask(llm, prompts)


@pytest.mark.parametrize("case", [TIMM, BACKEND])
def test_weights_load_a_second_time_into_a_live_model(case):
    env = {**WEIGHTS, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    compare_logprobs(reference(case), call(case, _reload, engine_args(case), CASES[case].prompts(), env=env).value)


def _cache_keys(args):
    config = runners.engine_config(args)
    return repr(config.compile_factors() if hasattr(config, "compile_factors") else config.compute_hash())


@pytest.mark.vllm("0.9.2", "newest")
def test_stock_and_each_mode_have_compile_cache_keys_of_their_own():
    keys = [call(TIMM, _cache_keys, engine_args(TIMM), env=env).value for env in (OFF, OFF, {}, WEIGHTS)]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def _text_only(args):
    with model_level.loaded(args) as model:
        layers = [(name, type(m).__name__, sorted(vars(m))) for name, m in model.named_modules()]
        return layers, [tuple(p.shape) for p in model.parameters()], _cache_keys(args)


def test_a_text_only_model_is_built_exactly_as_stock():
    args = {"model": CASES["medusa"].checkpoint(), "dtype": "float32", "model_impl": "transformers"}
    stock, patched = (call("medusa", on_ranks, 2, _text_only, args, env=env).value for env in (OFF, {}))
    assert stock == patched and len(stock[0][0]) > 20
