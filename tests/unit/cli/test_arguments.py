"""Every command refuses a bad argument before anything starts."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
import transformers
from support import COMMAND, output, run

from vlm_tp_patch.harness.bench.subject import Load, Subject
from vlm_tp_patch.harness.cases import CASES


@pytest.mark.parametrize(
    "words, cause",
    [
        (["verify", "--model", ""], "--model: it is empty"),
        (["bench", "--model", ""], "--model: it is empty"),
        (["plan", " "], "MODEL: it is empty"),
        (["plan", "./nowhere"], "model folder ./nowhere does not exist"),
        (["verify", "--junit", "folder"], "--junit folder can't be written: Is a directory"),
        (["verify", "--junit", "pipe"], "--junit pipe can't be written"),
        (["bench", "--requests"], "needs --model"),
        (["bench", "--image", "a.png"], "need --requests"),
        (["run", "--cpu", "--", "python", "serve.py"], "run --cpu -- vllm serve MODEL"),
        (["status", "--", "--json"], "takes no arguments"),
    ],
)
def test_a_refusal_names_its_cause(words, cause, tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    done = run(COMMAND, *words, cwd=tmp_path, timeout=20)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_named_pipe_is_no_image(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    code = "from vlm_tp_patch.harness import images; images.check('pipe.png')"
    assert "pipe.png is not a regular file" in run(sys.executable, "-c", code, cwd=tmp_path, timeout=20).stderr


def test_an_earlier_green_junit_file_does_not_outlast_a_run_that_stops_early(tmp_path):
    (tmp_path / "junit.xml").write_text(f'<testsuite errors="0">{"<testcase/>" * 100}</testsuite>')
    assert run(COMMAND, "verify", "--junit", tmp_path / "junit.xml", "--case", "none").returncode == 2
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


def test_the_list_of_cases_as_json():
    cases = json.loads(output(COMMAND, "verify", "--list", "--json"))["cases"]
    assert [case["name"] for case in cases] == list(CASES)
    assert all(case["applies"] != bool(case["reason"]) for case in cases)


def test_bench_takes_a_tower_or_says_why_not(tmp_path, monkeypatch):
    def check(name, config=None):
        if config:
            config.save_pretrained(name := tmp_path / name)
        Subject(str(name), "float32", "cpu").check([Load(1)])

    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    check("internvl", transformers.InternVLConfig(vision_config={**small, "image_size": [28, 56]}))
    with pytest.raises(ValueError, match="it has no vision tower"):
        check("text", transformers.GPT2Config())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"Did you mean vit_base_patch16_224\?"):
        check("vit_bse_patch16_224")
