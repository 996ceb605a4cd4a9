"""`vllm serve` on loopback, asked through the OpenAI chat API."""

import contextlib
import io
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import work
from support import COMMAND, OFF, SMALL_TILES, call, reference, smolvlm, smolvlm_case, started, variables

from vlm_tp_patch import __version__
from vlm_tp_patch.build_id import build_id
from vlm_tp_patch.harness import Prompt, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.harness.serving import Client, chat_body, image_part

VLLM = Path(sys.executable).with_name("vllm")
STANDIN = ["--dtype=float32", "--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}']


class Server(Client):
    def ask(self, content, headers=()):
        body = chat_body(content, max_tokens=8, return_token_ids=True, logprobs=True)
        return self.send("/v1/chat/completions", body, dict(headers))

    def chat(self, content, headers=()):
        """The answer's tokens and logprobs, or the status of a refusal."""
        with contextlib.closing(self.ask(content, headers)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                return response.status
            choice = json.load(response)["choices"][0]
            return choice["token_ids"], [step["logprob"] for step in choice["logprobs"]["content"]]

    def counts(self):
        """The shim's metrics, once the API servers have asked the engines."""
        time.sleep(3)
        found = Counter()
        for sample in self.metrics():
            if sample.name.startswith("vlm_tp_patch_") and not sample.name.endswith("_created"):
                found[(sample.name.removeprefix("vlm_tp_patch_"), *sample.labels.values())] += sample.value
        return found

    def megabytes(self):
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in process.members(self.pid)]
        return sum(int(re.search(r"Pss_Anon:\s+(\d+)", text)[1]) for text in texts) / 1024


@contextlib.contextmanager
def serving(folder, model, *options, env, before=(), tp=2):
    server = Server(timeout=400)
    server.log, server.work = folder / "server.log", folder / "work"
    command = [*before, VLLM, "serve", model, *server.server_options, f"-tp={tp}", *STANDIN, *options]
    if "--cpu" in before:  # which has to bring the stand-in by itself
        command = [*before, "vllm", "serve", model, *server.server_options, f"-tp={tp}", *options]
    env = variables({**env, "WORK": server.work, "VLLM_LOG_STATS_INTERVAL": "0.5"}, standin="--cpu" not in before)
    with server.log.open("w") as file, started(command, env, stdout=file, stderr=file, cwd=folder) as child:
        assert server.wait_for(lambda: child.poll() is None, 400), server.log.read_text()[-8000:]
        work.begin(server.work)
        server.pid = child.pid
        yield server


def like(answer):
    logprobs = [top[token] for token, top in zip(answer.token_ids, answer.logprobs)]
    return answer.token_ids, pytest.approx(logprobs, abs=1e-3)


def picture(image):
    file = io.BytesIO()
    file.write(image) if isinstance(image, bytes) else image.save(file, "PNG")
    return image_part(file.getvalue())


def content(prompt):
    """The tiny models' chat template joins these parts into the prompt again."""
    images = iter(prompt.images)
    parts = filter(None, re.split("(<image>)", prompt.text))
    return [picture(next(images)) if part == "<image>" else {"type": "text", "text": part} for part in parts]


@pytest.mark.parametrize("mode", ["data", pytest.param("weights", marks=pytest.mark.slow)])
def test_deepseek_vl2(mode, tmp_path):
    """Data mode by the variable and vLLM's own option; weights mode by `vlm-tp-patch run`."""
    case, options = CASES["deepseek-vl2"], ["--max-model-len=2048", "--limit-mm-per-prompt.image=2"]
    env, before = {**case.env, "VLM_TP_PATCH_MODE": "weights", "VLLM_CACHE_ROOT": tmp_path}, [COMMAND, "run", "--"]
    if mode == "data":
        env, before, options = {**env, "VLM_TP_PATCH": "1"}, [], [*options, "--mm-encoder-tp-mode=data"]
    with serving(tmp_path, case.checkpoint(), *options, env=env, before=before) as server:
        before = server.counts()
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(server.chat, map(content, case.prompts())))
        counts = server.counts() - before
    assert counts["encoder_calls_total", "items" if mode == "data" else "weights"] in (1, 2, 3)
    shortcut = "data_parallel" if mode == "data" else "tensor_parallel"
    assert counts["shortcut_calls_total", shortcut] > 0 and counts["shortcut_calls_total", "fused_kernels"] > 0
    assert counts["preparations_total", "one"] == 3 and counts["encoder_seconds_total",] > 0
    assert [{__version__, build_id(), "weights"} <= set(key) for key in before if key[0] == "info"] == [True]
    assert answers == [like(answer) for answer in reference(case.name)]
    work.assert_divided(server.work, case.name, mode)
    assert "mm-encoder-tp-mode data" not in server.log.read_text()
    cached = [json.loads(file.read_text())["modelinfo"] for file in tmp_path.glob("modelinfos/*deepseek_vl2*")]
    assert [info["supports_multimodal_encoder_tp_data"] for info in cached] == [False]


@pytest.mark.slow
def test_data_parallel_engines_and_two_api_servers(tmp_path):
    case = CASES["llava-3-heads"]
    options = ["--model-impl=transformers", "--max-model-len=512", "--data-parallel-size=2", "--api-server-count=2"]
    env = {**case.env, "VLM_TP_PATCH": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"}  # or each worker wants a NUMA node
    with serving(tmp_path, case.checkpoint(), *options, env=env) as server:
        before = server.counts()
        with ThreadPoolExecutor(12) as pool:
            engines = [{"X-data-parallel-rank": "0"}] * 4 + [{"X-data-parallel-rank": "1"}] * 4 + [{}] * 4
            answers = list(pool.map(server.chat, map(content, case.prompts() * 3), engines))
        counts = server.counts() - before
    assert sum(count for key, count in counts.items() if key[0] == "encoder_items_total") == 2 * 4  # each engine's 4
    assert answers == [like(answer) for answer in reference(case.name)] * 3
    work.assert_images_are_shared(server.work, 2, engines=2)


def ask_smolvlm(folder, tp, *options, photographs=2):
    """Returns the folder that counts the work."""
    prompts, wanted = smolvlm_case(photographs)
    options += ("--max-model-len=1024", "--max-num-seqs=2", "--limit-mm-per-prompt.image=1")
    options += ("--mm-processor-kwargs", json.dumps(SMALL_TILES), "--skip-mm-profiling")
    with serving(folder, smolvlm(), *options, env={}, before=[COMMAND, "run", "--cpu", "--"], tp=tp) as server:
        answers = [server.chat([picture(p.images[0]), {"type": "text", "text": "What is this?"}]) for p in prompts]
    assert answers == [like(answer) for answer in wanted]
    return server.work


@pytest.mark.slow
def test_real_smolvlm_on_three_ranks(tmp_path):
    work.assert_images_are_shared(ask_smolvlm(tmp_path, 3, "--model-impl=transformers"), 3, most=0.6)


def test_real_smolvlm_on_two_ranks_which_do_not_divide_its_heads(tmp_path):
    ask_smolvlm(tmp_path, 2, photographs=1)
    assert "query heads 9 to 12, KV heads 3 to 4" in (tmp_path / "server.log").read_text()


@pytest.mark.slow
def test_a_stuck_worker_holds_up_neither_the_metrics_nor_vllms_time_limit(tmp_path):
    """It comes back once, late, and the next answer must not be a reply to anything else."""
    case = CASES["llava-3-heads"]
    env = {**case.env, "VLM_TP_PATCH": "1", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "8"}
    with serving(tmp_path, case.checkpoint(), "--model-impl=transformers", "--max-model-len=512", env=env) as server:
        [worker] = [
            pid for pid in process.members(server.pid) if b"Worker_TP1" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]
        os.kill(worker, signal.SIGSTOP)
        before = server.counts()
        os.kill(worker, signal.SIGCONT)
        assert server.chat(content(case.prompts()[1])) == like(reference(case.name)[1])
        assert any(key[0] == "encoder_calls_total" for key in server.counts() - before)
        os.kill(worker, signal.SIGSTOP)
        server.counts()
        server.timeout = 40
        assert server.chat(content(case.prompts()[0])) == 500


@pytest.mark.slow
def test_soak(tmp_path):
    """Two waves of 500 requests at once. A tenth are cancelled, and a tenth have a broken image."""
    case, chance = CASES["llava-onevision"], random.Random(0)
    prompts = []
    for number in range(40):
        images = [pattern(chance.randint(20, 150), chance.randint(20, 150), 10 * number + i) for i in range(number % 2)]
        prompts.append(Prompt("<image>" * len(images) + f"Number {number}?", images))
    wanted = call(case.name, runners.generate_with_hf, case.checkpoint(), {}, prompts, env=OFF).value
    contents = list(map(content, prompts))

    def holds(number):
        if number % 10 == 0:
            return server.chat([picture(b"\x89PNG\r\n\x1a\n" + bytes(number))]) in (400, 422)
        if number % 10 == 1:
            with contextlib.closing(server.ask(contents[number % 40])):
                time.sleep(number / 100)
            return True
        return server.chat(contents[number % 40]) == like(wanted[number % 40])

    options = ["--model-impl=transformers", "--max-model-len=512", "--limit-mm-per-prompt", '{"image": 1, "video": 0}']
    options += ["--mm-processor-cache-gb=0", "--no-enable-prefix-caching"]  # so that every image is encoded
    with serving(tmp_path, case.checkpoint(), *options, env={**case.env, "VLM_TP_PATCH": "1"}) as server:
        memory = []
        for _ in range(2):
            with ThreadPoolExecutor(500) as pool:
                assert [number for number, good in enumerate(pool.map(holds, range(500))) if not good] == []
            memory.append(server.megabytes())
    assert memory[1] < memory[0] * 1.03
    work.assert_images_are_shared(server.work, 2, most=0.95)
