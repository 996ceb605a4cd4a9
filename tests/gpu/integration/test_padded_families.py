"""Padded models on the kernels that vLLM picks: ranks over NCCL answer as one rank of stock."""

import pytest
from padded_models import MODELS
from support import OFF
from test_nccl import free_port, over_nccl, start_engine
from test_quantized import unless_the_driver_is_too_old

from vlm_tp_patch.harness import compare_logprobs, runners
from vlm_tp_patch.integration.padding.plan import padding_of
from vlm_tp_patch.patching.modules import source_path

pytestmark = [pytest.mark.gpu, pytest.mark.vllm("newest")]
ENV = {"VLLM_USE_DEEP_GEMM": "0", "VLM_TP_PATCH_STRICT": "1"}


def _kernels(model):
    """The classes of the kernels in the padded model, for the log."""
    owners = [getattr(layer, name, None) for layer in model.modules() for name in ("scheme", "quant_method")]
    kernels = [getattr(owner, name, None) for owner in owners for name in ("kernel", "fp8_linear", "experts_cls")]
    return sorted({getattr(kernel, "__name__", type(kernel).__name__) for kernel in kernels if kernel})


def _shorten_start_up():
    """Greedy requests need no sampling kernel, and any of a Triton kernel's tunings gives the right result."""
    from triton.runtime import Autotuner
    from vllm.v1.sample.ops import topk_topp_triton

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda *args: prune(*args)[:1]
    topk_topp_triton.is_supported = lambda *_: False


def _engine(args, prompts, port, changes):
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    _shorten_start_up()
    llm = start_engine(args, port, dtype=args["dtype"], kernel_config={"enable_jit_warmup": False}, **changes)
    [(padding, kernels)] = llm.apply_model(lambda model: (padding_of(model), _kernels(model)))
    answers = runners.ask(llm, prompts)
    # Dynamo's cache keeps vLLM's piecewise graphs, and NCCL's shutdown would wait for them for ever, on stock too.
    CUDAGraphWrapper.clear_all_graphs()
    return answers, padding and padding.describe(), kernels


def check(name, folder, **changes):
    model, is_hybrid = MODELS[name], "linear_key_head_dim" in MODELS[name].counts
    args = model.save(folder, "bfloat16" if is_hybrid or "gemma" in name else "float16")
    if not source_path("flashinfer"):
        changes["additional_config"] = {"gdn_prefill_backend": "triton"}
    if "gemma" in name and not source_path("cutlass"):  # for FlashAttention 4
        changes["attention_backend"] = "TRITON_ATTN"
    with unless_the_driver_is_too_old():
        [(wanted, *_)] = over_nccl(1, _engine, args, model.prompts(), free_port(), changes, env={**ENV, **OFF})
    is_8_bit = "fp8" in model.scheme or "w8a8" in model.scheme  # then a sum in another order moves inputs far
    tolerance = 0.3 if is_8_bit else 0.15 if args["dtype"] == "bfloat16" else 0.05
    job = _engine, {**args, **model.options}, model.prompts(), free_port(), changes
    for answers, described, kernels in over_nccl(model.tp, *job, env=ENV):
        print(name, kernels, "logprobs differ by", compare_logprobs(wanted, answers, tolerance, near_tie=tolerance))
        assert model.changes in described


@pytest.mark.parametrize("name", MODELS)
def test_the_tokens_are_those_of_one_rank(name, tmp_path):
    check(name, tmp_path)


def test_4_bit_experts_on_triton_in_place_of_marlin(tmp_path):
    check("ct-w4a16 experts", tmp_path, moe_backend="triton")


def test_with_torch_compile(tmp_path):
    check("qwen3-vl-moe", tmp_path, compilation_config={"cudagraph_capture_sizes": [1, 2]})
