"""`bench --requests`. No figure is held against a target here."""

import json
import shutil

import pytest
from support import COMMAND, output

from vlm_tp_patch.harness import images
from vlm_tp_patch.harness.bench import requests
from vlm_tp_patch.harness.cases import CASES


@pytest.mark.vllm("0.9.2")
def test_both_servers_are_timed_by_stage(tmp_path):
    model = shutil.copytree(CASES["llava-3-heads"].checkpoint(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["architectures"] = ["LlamaForCausalLM"]  # which vLLM's own class needs
    (model / "config.json").write_text(json.dumps(config))
    images.pattern(300, 200, 0).convert("P").save(tmp_path / "own.png")
    options = ["--image", tmp_path / "own.png", "--size", "320x240", "--json", "--", "--max-model-len=512"]
    result = json.loads(output(COMMAND, "bench", "--requests", "2", "--model", model, *options))
    assert [row["image"] for row in result["rows"]] == [str(tmp_path / "own.png"), "320x240"]
    for row in result["rows"]:
        for side in row["stock"], row["patched"]:
            assert set(side["stages_ms"]) == set(requests.STAGES)
            assert sum(side["stages_ms"].values()) == pytest.approx(side["first_token_ms"])  # two have mean = median
            assert side["stages_ms"]["preparation"] > 0 and side["images_per_s"] > 0
    assert "own.png, TP=1" in requests.text(result)
