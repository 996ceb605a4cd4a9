"""The metrics at TP=1, as offline `LLM.get_metrics()` returns them. `test_serve.py` has those of a server."""

from collections import Counter

import pytest
from native_models import qwen
from qwen import PLACEHOLDER
from support import call, engine_args

from vlm_tp_patch.harness import Prompt, runners
from vlm_tp_patch.harness.images import pattern


def _counts(llm):
    ours = [metric for metric in llm.get_metrics() if metric.name.startswith("vlm_tp_patch_")]
    return Counter({(each.name.removeprefix("vlm_tp_patch_"), *each.labels.values()): each.value for each in ours})


def _two_images_and_a_text(args, placeholder):
    llm = runners.start_engine({**args, "tensor_parallel_size": 1, "disable_log_stats": False})
    before = _counts(llm)
    for prompt in Prompt(placeholder, [pattern(64, 64, 1)]), Prompt("text"), Prompt(placeholder, [pattern(64, 64, 2)]):
        runners.ask(llm, [prompt], max_tokens=2)
    return _counts(llm) - before, _counts(llm) == _counts(llm), [key for key in before if key[0] == "info"]


def test_a_native_tower_is_timed_and_takes_no_shortcut_on_a_cpu():
    job = _two_images_and_a_text, qwen(2), PLACEHOLDER
    counts, is_stable, info = call("own-qwen3-vl", *job, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).value
    assert counts.pop(("encoder_seconds",)) > 0 and counts.pop(("preparation_seconds", "one")) > 0
    assert counts == {("encoder_runs",): 2, ("preparations", "one"): 2} and is_stable and len(info) == 1


@pytest.mark.vllm("0.9.2")
def test_fused_kernels_are_counted_once_for_each_call():
    counts, *_ = call("deepseek-vl2", _two_images_and_a_text, engine_args("deepseek-vl2"), "<image>").value
    assert counts["encoder_runs",] == counts["shortcut_calls", "fused_kernels"] == 2 and counts["encoder_seconds",] > 0
