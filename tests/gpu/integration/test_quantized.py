"""Quantized models on vLLM's own kernels: two ranks over NCCL answer as one rank of stock, where two of stock stop."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from quantized import FORMATS, prompts_for_llava, save_decoder, save_llava
from support import OFF
from test_nccl import _engine, free_port, in_the_engine, over_nccl
from torch.utils.cpp_extension import CUDA_HOME

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, environment, runners
from vlm_tp_patch.patching.modules import source_path

pytestmark = pytest.mark.gpu
PROMPTS = [Prompt("Once upon a time"), Prompt("1, 2, 3,"), Prompt("A longer prompt takes another kernel. " * 3)]
# FP8 rounds each layer's input to four bits, so a sum in another order can move a value by a sixteenth.
TOLERANCES = {"awq": 0.05, "gptq": 0.05, "fp8": 0.3}


@contextlib.contextmanager
def unless_the_driver_is_too_old():
    try:
        yield
    except RunFailed as failure:
        if "PTX was compiled with an unsupported toolchain" in str(failure):
            pytest.skip("the driver is too old for stock's kernel")
        raise


def check(args, prompts, tolerance, stocks_error, env=None):
    """What each patched rank returned."""
    env = {"VLLM_USE_DEEP_GEMM": "0", **(env or {})}  # it takes bfloat16 only, and its warm-up needs nvcc
    with unless_the_driver_is_too_old():
        [(wanted, *_)] = in_the_engine(1, args, prompts, {**env, **OFF})
    ranks = in_the_engine(2, args, prompts, env)
    for answers, *_ in ranks:
        print("logprobs differ by", compare_logprobs(wanted, answers, tolerance, near_tie=tolerance))
    if stocks_error:
        with pytest.raises(RunFailed) as failure:
            in_the_engine(2, args, prompts, {**env, **OFF})
        assert not failure.value.hung and re.search(stocks_error, failure.value.log)
    return ranks


def check_decoder(folder, name, stocks_error=None, env=None, **counts):
    scheme = FORMATS[name]
    check(save_decoder(folder, scheme, **counts), PROMPTS, TOLERANCES[scheme["quant_method"]], stocks_error, env)


@pytest.mark.parametrize(
    "name, stocks_error",
    [
        ("awq", "not aligned with the quantized weight shape"),
        ("gptq", "Failed to find a kernel|machete_mm"),  # Machete takes the layer, and fails in its first product
        ("fp8-block", "not divisible by weight quantization block"),
    ],
)
def test_an_mlp_of_three_groups(tmp_path, name, stocks_error):
    check_decoder(tmp_path, name, stocks_error)


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8-block"])
def test_three_heads_too(tmp_path, name):
    """Marlin takes Machete's place, and Triton CUTLASS's."""
    others = "MacheteLinearKernel,CutlassFp8BlockScaledMMKernel,MarlinFP8ScaledMMLinearKernel"
    check_decoder(tmp_path, name, env={"VLLM_DISABLED_KERNELS": others}, heads=3, kv_heads=1)


@pytest.mark.skipif(environment.release()[:2] != (0, 26), reason="it needs a release that serves activation order")
def test_activation_order_is_refused_where_marlin_is_wrong_on_a_shard(tmp_path):
    args = save_decoder(tmp_path, FORMATS["gptq-act-order"], 16, 16, 4096)
    [(wanted, *_)] = in_the_engine(1, args, PROMPTS, {"VLM_TP_PATCH_STRICT": "1"})
    with pytest.raises(AssertionError):
        compare_logprobs(wanted, in_the_engine(2, args, PROMPTS, OFF)[0][0], TOLERANCES["gptq"], TOLERANCES["gptq"])
    with pytest.raises(RunFailed, match=r"activation order .* off by \d+% on a shard") as failure:
        in_the_engine(2, args, PROMPTS, {})
    print(failure.value)


def has_built_deepgemm():
    source = source_path("vllm.third_party.deep_gemm")
    return source and any(Path(source).parent.glob("_C*.so"))


def _in_bfloat16(*args):
    start = runners.start_engine
    runners.start_engine = lambda options: start({**options, "dtype": "bfloat16"})
    answers, *_ = _engine(*args)
    from vllm.utils.deep_gemm import should_use_deepgemm_for_fp8_linear

    return answers, should_use_deepgemm_for_fp8_linear(torch.bfloat16, (256, 256))


@pytest.mark.skipif(not has_built_deepgemm(), reason="this vLLM comes without DeepGEMM")
@pytest.mark.skipif(not (CUDA_HOME and Path(CUDA_HOME, "bin/nvcc").exists()), reason="DeepGEMM needs nvcc")
def test_block_fp8_on_deepgemm(tmp_path):
    args, found = save_decoder(tmp_path, FORMATS["fp8-block"]), []
    for size, env in (1, OFF), (2, {}):
        job = _in_bfloat16, args, PROMPTS, free_port()
        found += over_nccl(size, *job, env={**env, "VLLM_DEEP_GEMM_WARMUP": "skip"})
    for answers, has_deepgemm in found[1:]:
        assert has_deepgemm
        print("logprobs differ by", compare_logprobs(found[0][0], answers, TOLERANCES["fp8"], TOLERANCES["fp8"]))


def test_an_fp8_tower_with_three_heads(tmp_path):
    prompts = prompts_for_llava()
    for _, calls, _, failure in check(save_llava(tmp_path), prompts, TOLERANCES["fp8"], "3 is not divisible by 2"):
        assert any(own < items for _, items, own in calls) and "by zero" in failure
