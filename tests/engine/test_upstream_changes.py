"""Edited copies of the real wheels: a patch is `unsupported` or right, and never wrong."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import COMMAND, OFF, engine_args, output, run

import vlm_tp_patch
from vlm_tp_patch.harness import model_level
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.hooks.registry import source_path

DEEPSEEK = "vllm/model_executor/models/deepseek_vl2.py"
CHAMELEON = "vllm/model_executor/models/chameleon.py"


def edited(folder, *edits):
    """Put copies of the packages in `folder`: links to the installed files, but for the edited ones."""
    for file, old, new in edits:
        package = file.partition("/")[0]
        home = Path(source_path(package)).parent
        if not (folder / package).exists():
            shutil.copytree(home, folder / package, copy_function=lambda a, b: Path(b).symlink_to(a))
        text = (folder / file).read_text()
        assert old in text, f"{file} has no {old!r}"
        (folder / file).unlink()
        (folder / file).write_text(text.replace(old, new))
    return [folder]


def _features(args):
    tiles = torch.randn(3, 3, 384, 384, generator=torch.Generator().manual_seed(0))
    with model_level.loaded(args) as model:
        features = model._pixel_values_to_embedding(tiles, torch.tensor([[1, 2]]))[0]
    return features, next(record[1:] for record in vlm_tp_patch.status() if record.name == "deepseek-vl2")


def errors_by_mode(args):
    """In a process that has the edited packages: each mode's error against stock at TP=1, and its status."""
    for module in "engine.arg_utils", "model_executor.model_loader", "model_executor.models.deepseek_vl2":
        importlib.import_module(f"vllm.{module}")  # once, before the forks
    [(wanted, _)], found = on_ranks(1, _features, args), {}
    for mode in "data", "weights":
        os.environ.update(VLM_TP_PATCH="1", VLM_TP_PATCH_MODE=mode)
        vlm_tp_patch.install()
        ranks = on_ranks(2, _features, args)
        found[mode] = max(float((own - wanted).norm() / wanted.norm()) for own, _ in ranks), *ranks[0][1]
    print(json.dumps(found), flush=True)


def run_deepseek(folder, *edits):
    code = f"import engine.test_upstream_changes as tests; tests.errors_by_mode({engine_args('deepseek-vl2')!r})"
    env = {**CASES["deepseek-vl2"].env, **OFF}
    printed = output(sys.executable, "-c", code, path=edited(folder, *edits), env=env, standin=True)
    return json.loads(next(line for line in printed.splitlines() if line.startswith('{"data"')))


def test_renamed_attributes_and_new_arguments_give_the_right_result(tmp_path):
    found = run_deepseek(
        tmp_path,
        (DEEPSEEK, "def _init_vision_module(", "def _make_tower("),
        (DEEPSEEK, "self._init_vision_module(", "self._make_tower("),
        (DEEPSEEK, "self.vision.forward_features(pixel_values)", "self.vision.forward_features(pixel_values, gain=3)"),
        ("timm/models/vision_transformer.py", "def forward_features(\n            self,\n            x: torch.Tensor,",
         "def forward_features(\n            self,\n            x: torch.Tensor,\n            gain=1,"),
        ("timm/models/vision_transformer.py", "x = self.norm(x)\n        return x", "return self.norm(x) * gain"),
        ("timm/layers/attention.py", "self.attn_drop", "self.dropout"),
    )  # fmt: skip
    for mode, (error, state, reason) in found.items():
        assert error < 1e-5 and state == "applied" and f"{mode} mode on 2 ranks" in reason


def test_different_forwards_are_left_whole(tmp_path):
    found = run_deepseek(
        tmp_path,
        ("timm/layers/mlp.py", "x = self.drop1(x)", "x = x - x.mean(-1, keepdim=True)"),
        ("timm/layers/attention.py", "x = self.norm(x)", "x = x.flip(-1)"),
        ("timm/models/vision_transformer.py", "x = x + self.drop_path2(", "x = x + 0.5 * self.drop_path2("),
    )
    assert all(error < 1e-5 for error, *_ in found.values())
    assert "left whole" in found["weights"][2] and "a trial split gave a different result" in found["weights"][2]


def states(path, **env):
    done = run(COMMAND, "status", "--json", path=path, standin=True, env=env)
    report = json.loads(done.stdout)
    return done, report, {patch["name"]: (patch["state"], patch["reason"]) for patch in report["patches"]}


def test_a_renamed_class_on_an_unknown_release(tmp_path):
    path = edited(tmp_path, (DEEPSEEK, "DeepseekVLV2ForCausalLM", "DeepseekVL2Model"))
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    done, report, found = states(path)
    assert found["deepseek-vl2"][0] == "unsupported" and "has no DeepseekVLV2ForCausalLM" in found["deepseek-vl2"][1]
    assert done.returncode == 1 and done.stderr.count("patch deepseek-vl2 is unsupported") == 1
    assert report["untested"] and found["openvla"][0] == "applied"


@pytest.mark.vllm("0.5.4")
@pytest.mark.parametrize(
    "old, new, state",
    [
        (
            "        return hidden_states, residual\n\n\n# Copied",
            "        return hidden_states, None\n\n\n# Copied",
            "not-needed",
        ),
        ("hidden_states = residual + hidden_states", "hidden_states = residual * 3 + hidden_states", "unsupported"),
    ],
    ids=["fixed", "changed"],
)
def test_a_fork_that_fixed_or_changed_chameleons_layer(old, new, state, tmp_path):
    found = states(edited(tmp_path, (CHAMELEON, old, new)))[2]
    assert (found["chameleon-swin-norm"][0], found["chameleon-logits"][0]) == (state, "applied")
