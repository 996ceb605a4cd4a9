"""Today's families start at TP sizes at which stock stops, and give the tokens of one rank of stock."""

import re

import pytest
from padded_models import MODELS, SHARED_EXPERT, heads, text_only
from quantized import use_plain_kernels
from support import OFF

from vlm_tp_patch.harness import RunFailed, compare_logprobs, process, runners

ENV = {"VLM_TP_HARNESS_KV_MB": "64", "VLM_TP_PATCH_STRICT": "1"}
IN_CI = ("qwen2.5-vl", "qwen3-vl-moe", "qwen3.5", "gemma4-31b", "ct-w4a16")
IN_CI += ("dropout in attention", "a constructor that reads a tensor")


def _generate(model, args):
    if model.scheme:
        use_plain_kernels()
    return runners.generate(args, model.prompts())


def _save_and_generate(model, folder):
    args = model.save(folder)
    return args, _generate(model, args)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_CI)) for name in MODELS]
)
def test_the_tokens_are_those_of_one_rank(name, tmp_path):
    model = MODELS[name]
    args, wanted = process.call(_save_and_generate, model, tmp_path, env={**ENV, **OFF}, timeout=200).value
    args = {**args, **model.options, "tensor_parallel_size": model.tp}
    finished = process.call(_generate, model, args, env=ENV, timeout=300)
    compare_logprobs(wanted, finished.value, *(0.03, 0.03) if model.scheme else (1e-3,))
    assert model.changes in finished.log
    with pytest.raises(RunFailed) as failure:  # with vLLM's data mode, no tower is to blame
        process.call(_generate, model, {**args, "mm_encoder_tp_mode": "data"}, env={**ENV, **OFF}, timeout=200)
    assert re.search(r"divisible|assert .*%|shape .* is invalid", failure.value.log) and not failure.value.hung


def test_a_shared_expert_that_stock_counts_once_for_each_rank(tmp_path):
    model = text_only("Qwen2Moe", heads(2, 2, **SHARED_EXPERT), 2, ": shared expert width 101 to 112.")
    args, wanted = process.call(_save_and_generate, model, tmp_path, env={**ENV, **OFF}, timeout=200).value
    args = {**args, "tensor_parallel_size": model.tp}
    patched, stock = (process.call(_generate, model, args, env=env, timeout=200) for env in (ENV, {**ENV, **OFF}))
    compare_logprobs(wanted, patched.value)
    assert model.changes in patched.log
    with pytest.raises(AssertionError):
        compare_logprobs(wanted, stock.value, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl-moe"])
def test_compiled(name, tmp_path):
    model = MODELS[name]
    args, wanted = process.call(_save_and_generate, model, tmp_path, env={**ENV, **OFF}, timeout=200).value
    args = {**args, "tensor_parallel_size": model.tp, "enforce_eager": False, "compilation_config": {"mode": 3}}
    finished = process.call(_generate, model, args, env={**ENV, "TORCHDYNAMO_DISABLE": "0"}, timeout=600)
    compare_logprobs(wanted, finished.value)
    assert model.changes in finished.log and "saved AOT compiled function" in finished.log
