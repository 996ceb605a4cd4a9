"""The workload `offline`: one batch through `LLM.generate`, in an engine that is started for it."""

from __future__ import annotations

import io
import os
import time
from pathlib import Path
from typing import Any

from ... import engine_options, runners
from ...verify.user_prompts import Template
from . import server, stages, traffic
from .server import Deployment
from .session import Figures
from .sides import Side
from .workloads import LOAD_FACTOR, QUESTION

STARTED = "started"  # written among the stages
WARM_UP = 8  # images


def measure(deployment: Deployment, side: Side, picture: traffic.Picture, count: int) -> Figures:
    """Return a round's figures, with `start_up_s` and `kv_cache_tokens`. Raises ValueError or DidNotStart."""
    job = _generate, deployment, deployment.words_of(side), picture, LOAD_FACTOR * count
    with server.variables(deployment, side) as env:
        try:
            return server.call(*job, env=env)
        except ValueError as error:
            if STARTED in Path(env[stages.VARIABLE]).read_text():
                raise
            raise server.DidNotStart(str(error)) from None


def _generate(deployment: Deployment, words: list[str], picture: traffic.Picture, count: int) -> Figures:
    start = time.monotonic()
    server.prepare_process()
    from PIL import Image
    from vllm import SamplingParams

    args = {"model": deployment.model, "tensor_parallel_size": deployment.tp, **engine_options.parse(words)}
    llm = runners.start_engine({**args, "disable_log_stats": False})
    start_up = time.monotonic() - start
    with open(os.environ[stages.VARIABLE], "a") as stage_file:
        print(STARTED, start, start + start_up, file=stage_file)
    text = Template(llm.llm_engine.model_config, "").prompt(QUESTION["text"], [picture], []).text

    def images_per_s(size: int) -> float:
        files = traffic.new_images(traffic.file_of(picture), size)
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for image in images]
        began = time.monotonic()
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return size / (time.monotonic() - began)

    images_per_s(min(count, WARM_UP))
    before = stages.shortcuts(_samples(llm))
    figures: Figures = {"images_per_s": images_per_s(count), "start_up_s": start_up}
    if before is not None:
        figures["shortcuts"] = stages.taken_since(before, _samples(llm))
    return {**figures, "kv_cache_tokens": stages.kv_cache_tokens(_samples(llm))}


def _samples(llm: Any) -> list[stages.Sample]:
    metrics = llm.get_metrics() if hasattr(llm.llm_engine, "get_metrics") else ()
    return [stages.Sample(each.name, each.labels, each.value) for each in metrics if hasattr(each, "value")]
