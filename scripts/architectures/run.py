"""Takes one architecture through stock on one rank, stock on two, and the shim on two."""

from __future__ import annotations

import gc
import os
import re
import signal
import tempfile
import traceback
from itertools import combinations
from pathlib import Path

import fixed_rates
import wrapt
from sweep.subjects import NotTried, one_line

import vlm_tp_patch
from vlm_tp_patch.harness import RunFailed, process, runners
from vlm_tp_patch.harness.ranks import on_ranks

from .recipes import recipe_of
from .verdicts import NOT_TRIED, WRONG, Result, judge

TIME_LIMIT = 90  # seconds for each of the three runs
ENV = {"VLM_TP_PATCH": "0", "HF_HUB_OFFLINE": "1"}
# The families in widest use, by how their names begin. They come first, in a run and in the table.
MOST_USED = (
    *("Qwen", "Gemma", "InternVL", "Llava", "Llama4", "Mistral3", "Pixtral", "Whisper", "MiniCPM", "Glm", "Kimi"),
    *("Deepseek", "Phi", "Idefics3", "SmolVLM", "PaddleOCR", "DotsOCR", "Voxtral", "Molmo", "PaliGemma"),
)


def names() -> list[str]:
    return process.call(_names, env=ENV).value


def _names() -> list[str]:
    from vllm.model_executor.models.registry import _MULTIMODAL_MODELS

    def place(name: str) -> tuple[int, str]:
        return [*map(name.startswith, MOST_USED), True].index(True), name.lower()

    return sorted(_MULTIMODAL_MODELS, key=place)


def run(name: str, mode: str = "auto", time_limit: int = TIME_LIMIT) -> Result:
    """In a process group of its own, so that nothing it does can stop the next architecture."""
    try:
        finished = process.call(_run, name, mode, time_limit, env=ENV, timeout=5 * time_limit)
    except RunFailed as failure:
        return Result(name, WRONG, f"its process failed: {failure}", log=failure.log)
    return finished.value._replace(log=finished.log)


def _run(name: str, mode: str, time_limit: int) -> Result:
    from . import encode, weights

    try:
        args, calls, left_out = _subject(name)
    except NotTried as reason:
        return Result(name, NOT_TRIED, str(reason))
    except Exception as error:
        traceback.print_exc()
        return Result(name, NOT_TRIED, f"its small version could not be made: {one_line(error)}")
    gc.freeze()  # or each rank's collector would walk, and so copy, all that it inherits

    alone = _on_ranks(1, time_limit, encode.encode, args, calls)
    if isinstance(alone, str):
        return Result(name, NOT_TRIED, f"stock fails on one CPU rank: {alone}")
    weights.SHAPES.update(alone[0].shapes)
    left_out.update({call: output for call, output in alone[0].outputs.items() if isinstance(output, str)})
    calls = {call: items for call, items in calls.items() if call not in left_out}
    if not calls:
        return Result(name, NOT_TRIED, f"stock fails on one CPU rank: {next(iter(left_out.values()))}")
    stock = _on_ranks(2, time_limit, encode.encode, args, calls)

    os.environ.update(VLM_TP_PATCH="1", VLM_TP_PATCH_MODE=mode)
    vlm_tp_patch.install()
    always_run_data_parallel()
    patched = _on_ranks(2, time_limit, encode.encode, args, calls, True)
    result = judge(name, alone[0], stock, patched, left_out)
    if result.verdict == WRONG and not isinstance(patched, str):
        vlm_tp_patch.uninstall()
        regrouped = _on_ranks(1, time_limit, encode.encode, args, _parts_of(calls))
        if not isinstance(regrouped, str):
            return judge(name, alone[0], stock, patched, left_out, regrouped[0].outputs)
    return result


def always_run_data_parallel() -> None:
    """From now on, in this process and its forks. No rates would do that for every tower and every call."""
    fixed_rates.fix("free")
    wrapt.wrap_function_wrapper("vlm_tp_patch.encoder.cost_model", "CostModel.tensor_parallel", lambda *_: float("inf"))


def _parts_of(calls: dict) -> dict:
    """Each set of a call's items that a rank could get as its share, by the call's name and the items' numbers."""
    parts = {}
    for name, items in calls.items():
        for kind in {modality for modality, _ in items}:
            numbers = [number for number, (modality, _) in enumerate(items) if modality == kind]
            for size in range(len(numbers)):
                parts.update({(name, own): [items[n] for n in own] for own in combinations(numbers, size + 1)})
    return parts


def _subject(name: str) -> tuple[dict, dict, dict]:
    from vllm.model_executor.models import ModelRegistry

    from . import checkpoint, media

    recipe, folder = recipe_of(name), Path(tempfile.mkdtemp())
    checkpoint.write(name, recipe, ModelRegistry.models[name].load_model_cls(), folder)
    args = {"model": str(folder), "dtype": "float32", "model_impl": "vllm", "max_num_seqs": 4, **recipe.engine}
    calls, left_out = media.calls(runners.engine_config(args).model_config, recipe.is_heavy, recipe.inputs)
    if not calls:
        raise NotTried(f"no input could be prepared: {next(iter(left_out.values()), 'it names no modality')}")
    return args, calls, left_out


def _on_ranks(size: int, time_limit: int, *job) -> list | str:
    """Each rank's result, or what went wrong. Ranks that hang end with this process's group."""

    def give_up(*_):
        raise RuntimeError(f"it hangs for over {time_limit} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(time_limit)
    try:
        return on_ranks(size, *job)
    except RuntimeError as error:
        return re.sub(r"^rank \d: ", "", str(error).splitlines()[0])[:200]
    finally:
        signal.alarm(0)
