"""Which of vLLM's real configs get more capture sizes for prefill. The graphs themselves need a GPU."""

import dataclasses
import pickle

from native_models import qwen2_5

from vlm_tp_patch.harness import process, runners
from vlm_tp_patch.integration.compat.config_view import VllmConfigView
from vlm_tp_patch.integration.worker import prefill_sizes

# A part of the config, its changes, and the reason for keeping stock's sizes.
CHANGES = [
    ("compilation_config", {}, None),
    ("compilation_config", {"cudagraph_capture_sizes": [1, 4]}, "chosen"),
    ("compilation_config", {"max_cudagraph_capture_size": 8}, "chosen"),  # which is the default's value
    ("compilation_config", {"max_prefill_cudagraph_capture_tokens": 64}, "chosen"),
    ("compilation_config", {"prefill_cudagraph_capture_token_sizes": [8]}, "chosen"),
    ("compilation_config", {"use_breakable_cudagraph": True}, "not compiled"),
    ("model_config", {"multimodal_config": None}, "chosen"),
    ("model_config", {"sleep_mode_offload_cudagraph": True}, "one pool"),
    ("parallel_config", {"pipeline_parallel_size": 2}, "outside the TP group"),
    ("parallel_config", {"data_parallel_size": 2}, "outside the TP group"),
    ("parallel_config", {"enable_elastic_ep": True}, "outside the TP group"),
]


def _resolved(args, part, changes):
    """Resolve the sizes as vLLM does for a GPU, and return the config as a worker gets it."""
    from vllm.config import CompilationConfig, CUDAGraphMode

    config = runners.engine_config(args)
    config.model_config.enforce_eager = False
    config.compilation_config = CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE)
    vars(getattr(config, part)).update(changes)
    config._set_cudagraph_sizes()
    return pickle.loads(pickle.dumps(config))


def _obstacles(args):
    configs = [_resolved(args, part, changes) for part, changes, _ in CHANGES]
    configs += [_resolved(more, *CHANGES[0][:2]) for more in ({**args, "enable_lora": True}, args, args)]
    model = configs[-2].model_config
    model._model_info = dataclasses.replace(model._model_info, is_hybrid=True)
    configs[-1].speculative_config = True  # vLLM refuses a real one on a CPU
    sizes = configs[0].compilation_config.cudagraph_capture_sizes
    return [prefill_sizes.obstacle(VllmConfigView(config)) for config in configs], sizes


def test_only_default_sizes_are_extended_and_the_config_keeps_stocks():
    found, sizes = process.call(_obstacles, qwen2_5()).value
    reasons = [*(reason for *_, reason in CHANGES), "LoRA", "recurrent", "speculative"]
    assert sizes == [1, 2, 4, 8] and found[0] is None
    assert [reason in text for reason, text in zip(reasons[1:], found[1:])] == [True] * len(found[1:]), found
