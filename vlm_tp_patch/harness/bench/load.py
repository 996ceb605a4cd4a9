"""Starts one server and times requests to it. It runs in a process of the harness, whose end is the server's too.

`vllm bench serve` is of no use here: its generated images are noise, which no camera's JPEG resembles, and most
releases can't be given files.
"""

from __future__ import annotations

import io
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Union

from .. import images, runners, serving

Picture = Union[str, tuple[int, int]]  # a file, or the size of a generated photograph
STAGES = "VLM_TP_HARNESS_STAGES"
WARM_UP, CONCURRENCY, NAME = 3, 32, "bench"
ENGINE_STAGES = {"queue": "vllm:request_queue_time_seconds", "prefill": "vllm:request_prefill_time_seconds"}
# As the `vllm` command, which may not be on the path. The import obeys VLM_TP_PATCH.
VLLM = "import vlm_tp_patch, importlib.metadata as m; "
VLLM += "next(e for e in m.distribution('vllm').entry_points if e.name == 'vllm').load()()"


def measure(model: str, words: Sequence[str], pictures: Sequence[Picture], count: int) -> list[dict[str, Any]]:
    client = serving.Client()
    defaults = [_option(name, value) for name, value in runners.engine_defaults().items()]
    command = [sys.executable, "-c", VLLM, "serve", model, *defaults, *words, f"--served-model-name={NAME}"]
    server = subprocess.Popen([*command, *client.server_options])
    if not client.wait_for(server):
        raise RuntimeError("vllm serve did not start")
    return [_figures(client, picture, count) for picture in pictures]


def _option(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")


def _figures(client: serving.Client, picture: Picture, count: int) -> dict[str, Any]:
    def ask(body: bytes) -> float:
        start = time.perf_counter()
        client.fetch("/v1/chat/completions", body)
        return (time.perf_counter() - start) * 1000

    bodies = _bodies(picture, WARM_UP + 5 * count)
    for body in bodies[:WARM_UP]:
        ask(body)
    before = _stage_seconds(client)
    in_turn = list(map(ask, bodies[WARM_UP : WARM_UP + count]))
    stages = {stage: (total - before.get(stage, 0)) * 1000 / count for stage, total in _stage_seconds(client).items()}

    start = time.perf_counter()
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        at_once = sorted(pool.map(ask, bodies[WARM_UP + count :]))
    return {
        "first_token_ms": statistics.median(in_turn),
        "stages_ms": {**stages, "other": statistics.mean(in_turn) - sum(stages.values())},
        "images_per_s": len(at_once) / (time.perf_counter() - start),
        "p99_ms": at_once[math.ceil(0.99 * len(at_once)) - 1],
    }


def _bodies(picture: Picture, count: int) -> list[bytes]:
    """Build `count` request bodies. Each image gets a unique corner, so that no cache knows it."""
    from PIL import Image

    image = Image.open(picture) if isinstance(picture, str) else images.photograph(*picture)
    kind, side, chance = image.format or "JPEG", min(16, *image.size), random.Random(str(picture))
    options = {"exif": image.getexif(), "quality": "keep" if image.format == "JPEG" else 90}
    bodies = []
    for _ in range(count):
        image.paste(Image.frombytes("RGB", (side, side), chance.randbytes(3 * side * side)).convert(image.mode))
        file = io.BytesIO()
        image.save(file, kind, **options)
        content = [serving.image_part(file.getvalue()), {"type": "text", "text": "What is this?"}]
        bodies.append(serving.chat_body(content, model=NAME, max_tokens=1))
    return bodies


def _stage_seconds(client: serving.Client) -> dict[str, float]:
    """Return the total time so far in each stage that this release lets us see."""
    seconds: dict[str, float] = {}
    lines = [line.split() for line in Path(os.environ[STAGES]).read_text().splitlines()]
    stage_of = {f"{metric}_sum": stage for stage, metric in ENGINE_STAGES.items()}
    lines += [[stage_of[sample.name], sample.value] for sample in client.metrics() if sample.name in stage_of]
    for stage, value in lines:
        seconds[stage] = seconds.get(stage, 0) + float(value)
    return seconds
