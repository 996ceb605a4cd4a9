"""Quantized models on vLLM's own kernels: two ranks over NCCL answer as one rank of stock, where two of stock stop."""

import re
import socket
from pathlib import Path

import pytest
import torch
from quantized import FORMATS, dequantize, prompts_for_llava, quantize, save_decoder, save_llava
from support import OFF
from test_nccl import _engine, in_the_engine, over_nccl
from torch.utils.cpp_extension import CUDA_HOME
from towers import error

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, environment, runners
from vlm_tp_patch.patches.fixes.padding import reordered

pytestmark = pytest.mark.gpu
PROMPTS = [Prompt("Once upon a time"), Prompt("1, 2, 3,"), Prompt("A longer prompt takes another kernel. " * 3)]
# FP8 rounds each layer's input to four bits, so a sum in another order can move a value by a sixteenth.
TOLERANCES = {"awq": 0.05, "gptq": 0.05, "fp8": 0.3}
has_activation_order = pytest.mark.skipif(environment.release() >= (0, 35), reason="this vLLM has dropped it")


def check(args, prompts, tolerance, stocks_error, env=None):
    """What each patched rank returned."""
    env = {"VLLM_USE_DEEP_GEMM": "0", **(env or {})}  # it takes bfloat16 only, and its warm-up needs nvcc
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


@has_activation_order
@pytest.mark.parametrize(("heads", "kv_heads", "groups"), [(4, 2, 3), (3, 1, 67)])
def test_activation_order(tmp_path, heads, kv_heads, groups):
    """Marlin holds 32 groups at once."""
    stocks_error = "Failed to find a kernel" if groups == 3 else None
    check_decoder(tmp_path, "gptq-act-order", stocks_error, heads=heads, kv_heads=kv_heads, width=128 * groups)


def _marlins_error(groups, size):
    """On the first rank's inputs of a layer, and whether the shim would take it."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    scheme, inputs, outputs = FORMATS["gptq-act-order"], 128 * groups // size, 4096
    stored = quantize(torch.randn(outputs, 128 * groups), scheme)
    own = {
        name: stored[name][:rows].contiguous().cuda() for name, rows in (("qweight", inputs // 8), ("g_idx", inputs))
    }
    g_idx, order = marlin.marlin_sort_g_idx(own["g_idx"])
    weight = ops.gptq_marlin_repack(own["qweight"], order, inputs, outputs, 4)
    scales = marlin.marlin_permute_scales(stored["scales"].cuda(), inputs, outputs, 128)
    layer = (
        weight,
        scales,
        g_idx[:0],
        g_idx,
        order,
        marlin.marlin_make_workspace_new(g_idx.device),
        scalar_types.uint4b8,
    )
    x, exact = torch.randn(40, inputs).half().cuda(), dequantize(stored, scheme)[:, :inputs].cuda()
    products = (marlin.apply_gptq_marlin_linear(rows, *layer, outputs, inputs, False) for rows in (x[:1], x))
    worst = max(error(got.float().nan_to_num(), x[: len(got)].float() @ exact.T) for got in products)
    is_taken = not reordered.obstacle([True] * 128 * groups, size, 128) and reordered.is_dense(stored["g_idx"], size)
    return worst, is_taken


@has_activation_order
@pytest.mark.parametrize(("groups", "size", "is_right"), [(2, 2, 0), (4, 2, 1), (30, 6, 1), (240, 6, 1), (240, 16, 0)])
def test_marlin_is_wrong_where_activation_order_is_refused(groups, size, is_right):
    [(worst, is_taken)] = over_nccl(1, _marlins_error, groups, size)
    assert (worst < 0.01) == is_taken == is_right, worst


def _in_bfloat16(*args):
    start = runners.start_engine
    runners.start_engine = lambda options: start({**options, "dtype": "bfloat16"})
    answers, *_ = _engine(*args)
    from vllm.utils.deep_gemm import should_use_deepgemm_for_fp8_linear

    return answers, should_use_deepgemm_for_fp8_linear(torch.bfloat16, (256, 256))


@pytest.mark.skipif(not (CUDA_HOME and Path(CUDA_HOME, "bin/nvcc").exists()), reason="DeepGEMM needs nvcc")
def test_block_fp8_on_deepgemm(tmp_path):
    args, found = save_decoder(tmp_path, FORMATS["fp8-block"]), []
    for size, env in (1, OFF), (2, {}):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        found += over_nccl(size, _in_bfloat16, args, PROMPTS, port, env={**env, "VLLM_DEEP_GEMM_WARMUP": "skip"})
    for answers, has_deepgemm in found[1:]:
        assert has_deepgemm
        print("logprobs differ by", compare_logprobs(found[0][0], answers, TOLERANCES["fp8"], TOLERANCES["fp8"]))


def test_an_fp8_tower_with_three_heads(tmp_path):
    prompts = prompts_for_llava()
    for _, calls, _, failure in check(save_llava(tmp_path), prompts, TOLERANCES["fp8"], "3 is not divisible by 2"):
        assert any(own < items for _, items, own in calls) and "by zero" in failure
