"""The graphs of the encoder and of the prefill in a compiled engine, beside vLLM's other features."""

import functools

import pytest
from native_models import qwen2_5
from qwen import PLACEHOLDER
from support import OFF
from test_native_towers_gpu import counting_replays, started
from test_nccl import free_port, over_nccl

import vlm_tp_patch
from vlm_tp_patch.harness import Prompt, compare_logprobs, runners
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.patching.edits import Edits

pytestmark = pytest.mark.gpu
DEFAULTS = {"dtype": "bfloat16", "compilation_config": {}, "enable_prefix_caching": False, "max_model_len": 1280}
SIDES = (90, 60), (700, 620), (896, 800)  # 6, 550 and 928 tokens
NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
OWN_WORKERS = {"distributed_executor_backend": "mp", "worker_cls": "sharing_worker.SharingWorker"}
# The processes, the engine's options, whether the encoder replays, and why the prefill keeps stock's sizes.
FEATURES = {
    "a fixed cache": (1, {}, True, ""),
    "an extensible cache": (1, {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.15}, True, ""),
    "two ranks": (2, {}, True, ""),
    "sleep and reload": (1, {"enable_sleep_mode": True}, True, ""),
    "lora": (1, {"enable_lora": True, "max_lora_rank": 8}, True, "LoRA"),
    "speculative decoding": (1, {"speculative_config": NGRAM}, True, "speculative"),
    "two stages": (1, {"pipeline_parallel_size": 2, **OWN_WORKERS}, True, "outside the TP group"),
    "two engines": (2, {"tensor_parallel_size": 1, "data_parallel_size": 2}, True, "outside the TP group"),
    "the user's sizes": (1, {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}}, True, "chosen them"),
    "no graphs": (1, {"compilation_config": {"cudagraph_mode": "NONE"}}, False, None),
    "eager": (1, {"enforce_eager": True}, False, None),
}


def _watch(worker):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    def dispatch(original, *args, **kwargs):
        batch = original(*args, **kwargs)
        worker.padded.extend([batch.num_tokens] * (batch.cg_mode.name == "PIECEWISE"))
        return batch

    worker.padded, worker.replays = [], counting_replays()
    Edits().wrap(ModelCudaGraphManager, "dispatch", dispatch)


def _finish(worker):
    """Free vLLM's own graphs, which NCCL's teardown would wait for. The shim has to free those that it added."""
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    for table in (piece.concrete_cudagraph_entries for piece in CUDAGraphWrapper._all_instances):
        for key in [key for key in table if key.num_tokens <= 512]:
            del table[key]
    return len(worker.replays), worker.padded, {status.name: status.reason for status in vlm_tp_patch.status()}


def _answers(args, port, options):
    """Return each round's answers, and of the first worker the encoder's replays, the padded sizes and the notes."""

    def ask():
        llm.reset_mm_cache()
        llm.llm_engine.reset_encoder_cache()
        return [runners.ask(llm, [Prompt(PLACEHOLDER + "What?", [pattern(*sides, 0)])])[0] for sides in SIDES]

    llm = started(args, port, **{**DEFAULTS, **options})
    llm.collective_rpc(_watch)
    rounds = [ask()]
    for level in (1, 2) if options.get("enable_sleep_mode") else ():  # the second discards the weights
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        rounds.append(ask())
    return rounds, *llm.collective_rpc(_finish)[0]


@functools.cache
def stocks_answers():
    [([answers], replays, padded, _)] = over_nccl(1, _answers, qwen2_5(), free_port(), {"enforce_eager": True}, env=OFF)
    assert not replays and not padded
    return answers


@pytest.mark.parametrize("feature", FEATURES)
def test_graphs_work_or_step_aside(feature):
    size, options, has_encoder_graphs, reason = FEATURES[feature]
    (rounds, replays, padded, notes), *_ = over_nccl(size, _answers, qwen2_5(), free_port(), options)
    for answers in rounds:
        compare_logprobs(stocks_answers(), answers, tolerance=0.25, near_tie=0.25)
    assert replays == len(rounds) * len(SIDES) * has_encoder_graphs
    assert {size for size in padded if size > 512} == ({640, 1024} if reason == "" else set()), notes["prefill-graphs"]
    assert not reason or reason in notes["prefill-graphs"]
