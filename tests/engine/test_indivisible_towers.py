"""vLLM's own models start at TP sizes that do not divide their towers' heads."""

import pytest
from qwen import PLACEHOLDER, save_qwen3_vl
from support import OFF, call, engine_args

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, model_level, process, runners
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.harness.ranks import on_ranks


def test_qwen3_vl_with_three_heads(tmp_path):
    process.call(save_qwen3_vl, tmp_path, 3, env=OFF)
    args = {"model": str(tmp_path), "dtype": "float32", "max_model_len": 512, "max_num_seqs": 4}
    args["limit_mm_per_prompt"] = {"image": 2, "video": 0}
    prompts = [Prompt(f"Compare {PLACEHOLDER} with {PLACEHOLDER}.", [pattern(128, 128, 0), pattern(64, 192, 1)])]

    def run(tp, env):
        job = runners.generate, {**args, "tensor_parallel_size": tp}, prompts
        return process.call(*job, env={"VLM_TP_HARNESS_KV_MB": "64", **env}, timeout=200)

    wanted = process.call(runners.generate_with_hf, str(tmp_path), {}, prompts, env=OFF).value
    finished = run(2, {})
    compare_logprobs(wanted, finished.value)
    assert "every rank runs all of visual" in finished.log
    with pytest.raises(RunFailed) as failure:
        run(2, OFF)
    assert "3 is not divisible by 2" in failure.value.log


def _shapes(args):
    with model_level.loaded(args) as model:
        return {name: tuple(param.shape) for name, param in model.named_parameters()}


def test_a_tower_that_stock_can_shard_is_built_as_stocks():
    job = on_ranks, 2, _shapes, engine_args("gemma3", model_impl="vllm", load_format="dummy")
    assert call("gemma3", *job).value == call("gemma3", *job, env=OFF).value
