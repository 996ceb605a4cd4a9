"""`vllm serve` on loopback, asked through the OpenAI chat API."""

import base64
import contextlib
import http.client
import io
import json
import random
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import work
from support import COMMAND, OFF, SMALL_TILES, SMOLVLM, call, reference, smolvlm_case, started, variables

from vlm_tp_patch.harness import Prompt, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern

VLLM = Path(sys.executable).with_name("vllm")
STANDIN = ["--dtype=float32", "--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}']


class Server:
    def __init__(self, port, pid, log, work):
        self.port, self.pid, self.log, self.work = port, pid, log, work

    def send(self, content, headers=None):
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=400)
        body = json.dumps({**body, "return_token_ids": True, "logprobs": True})
        connection.request(
            "POST", "/v1/chat/completions", body, {"Content-Type": "application/json", **(headers or {})}
        )
        return connection

    def chat(self, content, headers=None):
        """The answer's tokens and logprobs, or the status of a refusal."""
        with contextlib.closing(self.send(content, headers)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                return response.status
            choice = json.load(response)["choices"][0]
            return choice["token_ids"], [step["logprob"] for step in choice["logprobs"]["content"]]

    def megabytes(self):
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in process.members(self.pid)]
        return sum(int(re.search(r"Pss_Anon:\s+(\d+)", text)[1]) for text in texts) / 1024


@contextlib.contextmanager
def serving(folder, model, *options, env, before=(), tp=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*before, VLLM, "serve", model, "--host=127.0.0.1", f"--port={port}", f"-tp={tp}", *STANDIN, *options]
    log, env = folder / "server.log", variables({**env, "WORK": folder / "work"})
    with log.open("w") as file, started(command, env, stdout=file, stderr=file, cwd=folder) as child:
        deadline = time.monotonic() + 400
        while "Application startup complete" not in log.read_text():
            assert child.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.5)
        work.begin(env["WORK"])
        yield Server(port, child.pid, log, env["WORK"])


def like(answer):
    logprobs = [top[token] for token, top in zip(answer.token_ids, answer.logprobs)]
    return answer.token_ids, pytest.approx(logprobs, abs=1e-3)


def picture(image):
    file = io.BytesIO()
    file.write(image) if isinstance(image, bytes) else image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def content(prompt):
    """The tiny models' chat template joins these parts into the prompt again."""
    images = iter(prompt.images)
    parts = filter(None, re.split("(<image>)", prompt.text))
    return [picture(next(images)) if part == "<image>" else {"type": "text", "text": part} for part in parts]


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_deepseek_vl2(mode, tmp_path):
    """Data mode by the variable and vLLM's own option; weights mode by `vlm-tp-patch run`."""
    case, options = CASES["deepseek-vl2"], ["--max-model-len=2048", "--limit-mm-per-prompt.image=2"]
    env, before = {**case.env, "VLM_TP_PATCH_MODE": "weights", "VLLM_CACHE_ROOT": tmp_path}, [COMMAND, "run", "--"]
    if mode == "data":
        env, before, options = {**env, "VLM_TP_PATCH": "1"}, [], [*options, "--mm-encoder-tp-mode=data"]
    with serving(tmp_path, case.checkpoint(), *options, env=env, before=before) as server:
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(server.chat, map(content, case.prompts())))
    assert answers == [like(answer) for answer in reference(case.name)]
    work.assert_divided(server.work, case.name, mode)
    assert "mm-encoder-tp-mode data" not in server.log.read_text()
    cached = [json.loads(file.read_text())["modelinfo"] for file in tmp_path.glob("modelinfos/*deepseek_vl2*")]
    assert [info["supports_multimodal_encoder_tp_data"] for info in cached] == [False]


def test_data_parallel_engines(tmp_path):
    case = CASES["llava-3-heads"]
    options = ["--model-impl=transformers", "--max-model-len=512", "--data-parallel-size=2", "--api-server-count=1"]
    env = {**case.env, "VLM_TP_PATCH": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"}  # or each worker wants a NUMA node
    with serving(tmp_path, case.checkpoint(), *options, env=env) as server:
        with ThreadPoolExecutor(12) as pool:
            engines = [{"X-data-parallel-rank": "0"}] * 4 + [{"X-data-parallel-rank": "1"}] * 4 + [None] * 4
            answers = list(pool.map(server.chat, map(content, case.prompts() * 3), engines))
    assert answers == [like(answer) for answer in reference(case.name)] * 3
    work.assert_images_are_shared(server.work, 2, engines=2)


def ask_smolvlm(folder, tp, *options):
    """Returns the folder that counts the work."""
    prompts, wanted = smolvlm_case()
    options += ("--max-model-len=1024", "--max-num-seqs=2", "--limit-mm-per-prompt.image=1")
    options += ("--mm-processor-kwargs", json.dumps(SMALL_TILES), "--skip-mm-profiling")
    with serving(folder, SMOLVLM, *options, env={"VLM_TP_PATCH": "1"}, tp=tp) as server:
        answers = [server.chat([picture(p.images[0]), {"type": "text", "text": "What is this?"}]) for p in prompts]
    assert answers == [like(answer) for answer in wanted]
    return server.work


def test_real_smolvlm_on_three_ranks(tmp_path):
    work.assert_images_are_shared(ask_smolvlm(tmp_path, 3, "--model-impl=transformers"), 3, most=0.6)


def test_real_smolvlm_on_two_ranks_which_do_not_divide_its_heads(tmp_path):
    ask_smolvlm(tmp_path, 2)
    assert "query heads 9 to 12, KV heads 3 to 4" in (tmp_path / "server.log").read_text()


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
            with contextlib.closing(server.send(contents[number % 40])):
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
