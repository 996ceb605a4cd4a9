"""Sends one mix of requests to a real server or `LLM`, and collects the answers and what the encoders got."""

import functools
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults import inject
from native_models import qwen
from outcomes import part, short_video

from vlm_tp_patch.harness import environment, images, process, runners, serving, vllm_serve
from vlm_tp_patch.harness.bench.requests import server, sides, stages, traffic
from vlm_tp_patch.harness.cases import QWEN_IMAGE

CHAT, SIZE = "/v1/chat/completions", (700, 520)  # just over a megabyte, which travels in shared memory
SIZES = {"size": {"shortest_edge": 32 * 32, "longest_edge": 1024 * 512}}
ARGS = {"max_model_len": 2048, "mm_processor_kwargs": SIZES, "worker_extension_cls": "encoder_inputs.Extension"}
ON_A_GPU = {"dtype": "bfloat16", "enforce_eager": True, "max_num_batched_tokens": 2048}
ON_A_GPU.update(gpu_memory_utilization=0.03, kv_cache_memory_bytes=1 << 26)


def _args(**changes):
    return {**qwen(2), **ARGS, **(ON_A_GPU if environment.gpu_count() else {}), **changes}


def _env(is_patched, file):
    env = {"VLM_TP_PATCH": str(int(is_patched)), "VLM_TP_PATCH_STRICT": "1", "VLM_TP_PATCH_THREADS": "3"}
    return {**env, "ENCODER_INPUTS": file.name, "OMP_NUM_THREADS": "1"}


def _seen(file):
    return {tuple(json.loads(line)) for line in Path(file.name).read_text().splitlines()}


def _ask(client, parts):
    reply = json.loads(client.fetch(CHAT, serving.chat_body([*parts, serving.text_part("What?")], max_tokens=2)))
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def _ask_beside_aborts(client, parts, tries=10):
    """On stock too, an abort can keep a cached item from the engine. The next request for it gets a 500, to retry."""
    try:
        return _ask(client, parts)
    except serving.Refused as refusal:
        if refusal.status != 500 or tries == 1:
            raise
    return _ask_beside_aborts(client, parts, tries - 1)


def _traffic(client):
    chance, parts = random.Random(0), [part(seed, SIZE if seed < 5 else (1500, 1100)) for seed in range(8)]
    answers = [_ask(client, parts[:turn]) for turn in (1, 2, 3)]
    answers += [_ask(client, parts[5:])]
    answers += [_ask(client, [short_video(seed)]) for seed in (0, 20, 20)]
    with pytest.raises(serving.Refused) as refusal:
        _ask(client, [parts[0], serving.image_part(traffic.file_of(SIZE)[:-2000])])
    burst = [chance.choices(parts, k=chance.randint(1, 2)) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        at_once = list(pool.map(functools.partial(_ask, client), burst))
        beside_aborts = pool.map(functools.partial(_ask_beside_aborts, client), burst)
        for each in burst[:6]:
            connection = client.send(CHAT, serving.chat_body(each, max_tokens=50))
            time.sleep(chance.random() / 20)
            connection.close()
        at_once += beside_aborts
    rendered = json.loads(client.fetch(f"{CHAT}/render", serving.chat_body(parts[:1])))["features"]["kwargs_data"]
    return [*answers, str(refusal.value), hash(repr(rendered))], at_once


@functools.cache
def served(is_patched, tp=1, **changes):
    """Return the answers in turn and of the burst, the encoders' inputs, and the shortcuts. The cache holds 2 items."""
    args = _args(**{"mm_processor_cache_gb": 0.02, "enable_scale_out": True, **changes})
    words = [
        vllm_serve._option(name, value).replace('"', "") if type(value) is str else vllm_serve._option(name, value)
        for name, value in args.items()
        if name != "model"
    ]
    with tempfile.NamedTemporaryFile() as file:
        side = sides.Side("patched" if is_patched else "stock", env=_env(is_patched, file))
        with server.started(server.Deployment(args["model"], tp, words), side) as running:
            running.client.timeout = 120
            assert running.client.wait_for(running.running.is_alive, 400), running.failure()
            in_turn, at_once = _traffic(running.client)
            time.sleep(3 * server.STATS_INTERVAL)
            return in_turn, at_once, _seen(file), stages.shortcuts(running.client.metrics())


def _batch(args, faults):
    import io

    import torch
    from PIL import Image
    from vllm import SamplingParams

    from vlm_tp_patch.harness import media

    if faults:
        inject(*faults)
    llm, greedy = runners.start_engine(args), SamplingParams(temperature=0, max_tokens=2)
    unread = Image.open(io.BytesIO(traffic.file_of(SIZE)))  # several prompts share it, and it is read on first use
    pictures = [unread] * 4 + [images.photograph(*SIZE, seed % 5) for seed in range(1, 9)]
    prompts = [{"prompt": QWEN_IMAGE + "What?", "multi_modal_data": {"image": image}} for image in pictures]
    prompts[6:6] = [
        "Hello",
        {"prompt": QWEN_IMAGE.replace("image", "video"), "multi_modal_data": {"video": media.video(160, 96, 4, 0)}},
    ]
    with pytest.raises(Exception, match="aspect ratio") as refusal:
        bad = {**prompts[0], "multi_modal_data": {"image": Image.new("RGB", (3000, 1))}}
        llm.generate([prompts[0], bad, *prompts[-3:]], greedy, use_tqdm=False)
    outputs = llm.generate(prompts, greedy, use_tqdm=False)
    outputs += llm.chat(
        [[{"role": "user", "content": [part(seed, SIZE)]}] for seed in (20, 21, 20)], greedy, use_tqdm=False
    )
    return [list(each.outputs[0].token_ids) for each in outputs], refusal.typename, torch.get_num_threads()


@functools.cache
def offline(is_patched, in_process=False, faults=()):
    with tempfile.NamedTemporaryFile() as file:
        env = {**_env(is_patched, file), "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process))}
        env["VLM_TP_PATCH_STRICT"] = str(int(not faults))
        finished = process.call(_batch, _args(), faults, env=env, timeout=400, on_gpu=environment.gpu_count() > 0)
        return finished.value, _seen(file), finished.records
