"""The engine arguments of tiny models that vLLM implements natively."""

import functools
import shutil

from qwen import save_qwen2_5_vl, save_qwen3_vl
from support import OFF, engine_args

from vlm_tp_patch.harness import environment, process
from vlm_tp_patch.harness.checkpoints.own_models import as_published


@functools.cache
def qwen(heads):
    folder = environment.scratch() / f"qwen3-vl-{heads}"
    process.call(save_qwen3_vl, folder, heads, env=OFF)
    limits = {"limit_mm_per_prompt": {"image": 3, "video": 2}}
    return {"model": str(folder), "dtype": "float32", "max_model_len": 512, "max_num_seqs": 4, **limits}


@functools.cache
def native(case):
    folder = environment.scratch() / f"native-{case}"
    shutil.copytree(engine_args(case)["model"], folder)
    process.call(as_published, folder, env=OFF)
    return engine_args(case, model=str(folder), model_impl="vllm")


@functools.cache
def qwen2_5():
    folder = environment.scratch() / "qwen2.5-vl"
    process.call(save_qwen2_5_vl, folder, env=OFF)
    limits = {"limit_mm_per_prompt": {"image": 4, "video": 0}}
    return {"model": str(folder), "dtype": "float32", "max_model_len": 4096, "max_num_seqs": 4, **limits}
