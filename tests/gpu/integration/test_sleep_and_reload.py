"""The tower's CUDA graphs inside real vLLM, across sleep and a weight reload."""

import pytest
from support import OFF, engine_args
from test_nccl import FEW_GRAPHS
from towers import captured, replay_every_size

from vlm_tp_patch.harness import compare_logprobs, process, runners
from vlm_tp_patch.harness.cases import CASES

pytestmark = pytest.mark.gpu
CASE = CASES["deepseek-vl2"]


def _sleep_and_reload(args):
    def ask():
        llm.reset_mm_cache()
        llm.llm_engine.reset_encoder_cache()
        return runners.ask(llm, CASE.prompts())

    replay_every_size()
    llm = runners.start_engine(args)
    answers = [ask()]
    for level in 1, 2:  # the second discards the weights
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        answers.append(ask())
    return answers, llm.apply_model(lambda model: bool(captured(model.vision)))[0]


def test_answers_survive_sleep_and_reload():
    options = {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**27, "enable_prefix_caching": False}
    args = engine_args(CASE.name, 1, dtype="float16", compilation_config={"mode": 0, **FEW_GRAPHS}, **options)
    env = {**CASE.env, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    run = process.call(_sleep_and_reload, {**args, "enable_sleep_mode": True}, env=env, on_gpu=True)
    stock = process.call(runners.generate, args, CASE.prompts(), env={**env, **OFF}, on_gpu=True).value
    answers, graphs = run.value
    for own in answers:
        compare_logprobs(stock, own, tolerance=0.05, near_tie=0.05)
    assert graphs
