"""Whole requests in real vLLM on one GPU, with the shim off and on: `python scripts/end_to_end.py`.

The model has DeepSeek-VL2-tiny's sizes and dummy weights. Prints JSON; docs/performance.md has the figures.
"""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path
from typing import Any

from vlm_tp_patch.harness import environment, process, runners
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.observe.records import TowerPlan

LANGUAGE = {
    **{"hidden_size": 1280, "intermediate_size": 6848, "num_hidden_layers": 12, "vocab_size": 129280},
    **{"num_attention_heads": 10, "num_key_value_heads": 10, "first_k_dense_replace": 1},
    **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 896},
    **{"n_group": 1, "topk_group": 1, "topk_method": "greedy"},
}
SIDES = {2: 384, 10: 1152}  # tiles -> side of a square image
REPEATS, BATCH, ANSWER = 20, 32, 64


def write_config(folder: Path) -> None:
    from vlm_tp_patch.harness.checkpoints.timm_models import deepseek_vl2

    deepseek_vl2(folder)
    (folder / "model.safetensors").unlink()
    for name in ("config.json", "processor_config.json"):
        config = json.loads((folder / name).read_text())
        config["candidate_resolutions"] = [[384 * a, 384 * b] for a in range(1, 10) for b in range(1, 9 // a + 1)]
        if name == "config.json":
            config["language_config"].update(LANGUAGE)
            config["projector_config"]["n_embed"] = LANGUAGE["hidden_size"]
        (folder / name).write_text(json.dumps(config))


def measure(folder: Path) -> dict[str, Any]:
    import torch
    from vllm import SamplingParams

    start = time.perf_counter()
    sizes = {"max_model_len": 4096, "max_num_seqs": BATCH, "gpu_memory_utilization": 0.5}
    llm = runners.start_engine({"model": str(folder), "load_format": "dummy", "dtype": "bfloat16", **sizes})
    figures: dict[str, Any] = {"start_s": time.perf_counter() - start}
    seeds, encoder = iter(range(10**6)), []

    def request_ms(side: int, count: int, tokens: int) -> float:
        images = [pattern(side, side, next(seeds)) for _ in range(count)]  # all new, so no cache helps
        requests = [{"prompt": "<image>What is this?", "multi_modal_data": {"image": image}} for image in images]
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        outputs = llm.generate(requests, sampling, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
        return (time.perf_counter() - start) * 1000

    def time_the_tower(model: Any) -> None:
        stock = model.vision.forward_features

        def timed(*args: Any) -> Any:
            torch.cuda.synchronize()
            start = time.perf_counter()
            features = stock(*args)
            torch.cuda.synchronize()
            encoder.append((time.perf_counter() - start) * 1000)
            return features

        model.vision.forward_features = timed

    for tiles, side in SIDES.items():
        request_ms(side, 8, 4)
        figures[tiles] = {
            "first_token_ms": statistics.median(request_ms(side, 1, 1) for _ in range(REPEATS)),
            "answer_ms": statistics.median(request_ms(side, 1, ANSWER) for _ in range(REPEATS // 2)),
            "images_per_s": BATCH * 1000 / statistics.median(request_ms(side, BATCH, 1) for _ in range(3)),
        }
    llm.apply_model(time_the_tower)  # last, because it makes the engine wait for the GPU
    for tiles, side in SIDES.items():
        for _ in range(REPEATS):
            request_ms(side, 1, 1)
        figures[tiles]["encoder_ms"] = statistics.median(encoder[-REPEATS:])
    return {"device": torch.cuda.get_device_name(), **figures}


if __name__ == "__main__":
    import end_to_end  # by its name, so that the child process finds the functions

    folder, runs = environment.scratch(), []
    process.call(end_to_end.write_config, folder, env={"VLM_TP_HARNESS_TINY": '{"depth": 1}'}, on_gpu=True)
    for switch in "0110":  # twice each, to show the noise; the first run also fills the compile caches
        env = {"VLM_TP_PATCH": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
        try:
            run = process.call(end_to_end.measure, folder, env=env, timeout=1200, on_gpu=True)
        except process.RunFailed as failure:
            raise SystemExit(failure.log[-6000:]) from None
        runs.append({"patched": any(isinstance(record, TowerPlan) for record in run.records), **run.value})
    print(json.dumps({"vllm": environment.version("vllm"), "runs": runs}, indent=2))
