"""Edited copies of the real wheels: a patch is `unsupported` or right, and never wrong."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from medusa_drafts import medusa_heads, wanted_medusa_tokens
from support import COMMAND, OFF, call, engine_args, output, run

import vlm_tp_patch
from vlm_tp_patch.harness import model_level
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.patching.modules import source_path

DEEPSEEK = "vllm/model_executor/models/deepseek_vl2.py"
CHAMELEON = "vllm/model_executor/models/chameleon.py"
MEDUSA = "vllm/model_executor/models/medusa.py"
MINICPM = "vllm/model_executor/models/minicpmv.py"
BACKEND = "vllm/model_executor/models/transformers.py"
REGISTRY = "vllm/model_executor/models/registry.py"
LAYERS = "vllm/model_executor/layers"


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
    code = f"import test_upstream_changes as tests; tests.errors_by_mode({engine_args('deepseek-vl2')!r})"
    env = {**CASES["deepseek-vl2"].env, **OFF}
    printed = output(
        sys.executable, "-c", code, path=[*edited(folder, *edits), Path(__file__).parent], env=env, standin=True
    )
    return json.loads(next(line for line in printed.splitlines() if line.startswith('{"data"')))


@pytest.mark.slow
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


@pytest.mark.slow
def test_different_forwards_are_left_whole(tmp_path):
    found = run_deepseek(
        tmp_path,
        ("timm/layers/mlp.py", "x = self.drop1(x)", "x = x - x.mean(-1, keepdim=True)"),
        ("timm/layers/attention.py", "x = self.norm(x)", "x = x.flip(-1)"),
        ("timm/models/vision_transformer.py", "x = x + self.drop_path2(", "x = x + 0.5 * self.drop_path2("),
    )
    assert all(error < 1e-5 for error, *_ in found.values())
    assert "left replicated" in found["weights"][2]
    assert "its shards gave a different result in validation" in found["weights"][2]


def states(path, **env):
    done = run(COMMAND, "status", "--json", path=path, standin=True, env=env)
    report = json.loads(done.stdout)
    return done, report, {patch["name"]: (patch["state"], patch["reason"]) for patch in report["patches"]}


def test_a_renamed_class_on_an_unknown_release(tmp_path):
    """The weight cache's daemon has moved too. Older releases have none, but this one can't be among them."""
    renamed = DEEPSEEK, "DeepseekVLV2ForCausalLM", "DeepseekVL2Model"
    path = moved(tmp_path, "vllm/preload/daemon.py", "vllm/preload/server.py", renamed)
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    done, report, found = states(path, VLLM_LOGGING_LEVEL="WARNING")
    assert found["deepseek-vl2"][0] == "unsupported" and "has no DeepseekVLV2ForCausalLM" in found["deepseek-vl2"][1]
    assert done.returncode == 1 and done.stderr.count("patch deepseek-vl2 is unsupported") == 1
    assert report["untested"] and found["openvla"][0] == "applied"
    assert found["weight-cache"][0] == "unsupported" and found["chameleon-logits"][0] == "not-needed"


def _build_on_an_unknown_release(args, folder):
    sys.path.insert(0, str(folder))
    with model_level.loaded(args):
        pass


def test_an_untested_release_gets_one_line_in_the_servers_log(tmp_path):
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    finished = call("deepseek-vl2", on_ranks, 2, _build_on_an_unknown_release, engine_args("deepseek-vl2"), tmp_path)
    assert finished.log.count("vLLM 0.99.0 is untested") == 1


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


@pytest.mark.vllm("0.9.2")
def test_a_fork_whose_code_is_spelled_differently_still_gets_its_fixes(tmp_path):
    path = edited(
        tmp_path,
        (CHAMELEON, ".to(\n            self.config.torch_dtype))", ".type(self.config.torch_dtype))"),
        (MEDUSA, "self.token_map.to(device=self.lm_heads[0].weight.device)", "pass"),
        (MINICPM, "instance_cls", "chosen"),
        (BACKEND, "class ConfigOverride:", "# Nothing here is multimodal.\nclass ConfigOverride:"),
        ("vllm/compilation/backends.py", "cache_dir", "cache_folder"),
        ("vllm/engine/arg_utils.py", "class EngineArgs:", "class EngineArgs:  # to do: mm_encoder_tp_mode"),
    )
    done, _, found = states(path)
    needed = "chameleon-image-dtype", "medusa-token-map", "minicpm-v-start", "transformers-vlm", "compile-cache"
    assert {name: found[name][0] for name in needed} == dict.fromkeys(needed, "applied")
    assert found["encoder-tp-mode"][0] == "not-needed" and done.returncode == 0


@pytest.mark.vllm("0.9.2")
def test_code_that_a_trial_does_not_recognise_is_unsupported(tmp_path):
    path = edited(
        tmp_path,
        (CHAMELEON, "self.config.torch_dtype))", "self.pixel_dtype))"),
        (CHAMELEON, '"weight_loader": row_parallel_weight_loader', '"weight_loader": default_weight_loader'),
        (MEDUSA, "ParallelLMHead", "VocabHead"),
        (MEDUSA, "DEFAULT_VOCAB_PADDING_SIZE, VocabHead", "DEFAULT_VOCAB_PADDING_SIZE, ParallelLMHead as VocabHead"),
        (MINICPM, "version = str(config.version)", "version = str(config.release)"),
        (REGISTRY, '("transformers", "TransformersForCausalLM")', '("transformers", "TransformersForAnything")'),
    )
    found = states(path)[2]
    assert {name for name, (state, _) in found.items() if state == "unsupported"} == {
        *("chameleon-image-dtype", "chameleon-norm-loader", "medusa-token-map", "medusa-head-size"),
        *("minicpm-v-start", "transformers-vlm", "transformers-vlm-class"),
    }


def print_medusa_heads(args):
    """In a process that has the edited packages: the heads' tokens or the error, without the patch and with it."""
    found = []
    for skip in "medusa-head-size", "":
        os.environ.update(VLM_TP_PATCH="1", VLM_TP_PATCH_SKIP=skip)
        vlm_tp_patch.install()
        importlib.import_module("vllm.model_executor.models.medusa")  # once, before the forks
        try:
            found.append(on_ranks(2, medusa_heads, args)[0][0])
        except RuntimeError as error:
            found.append(str(error))
    print("RESULT", json.dumps(found), flush=True)


@pytest.mark.vllm("0.9.2")
def test_medusa_heads_that_are_built_for_the_whole_vocabulary(tmp_path):
    """As they are in later releases."""
    path = edited(
        tmp_path,
        (
            MEDUSA,
            "self.unpadded_vocab_size = self.truncated_vocab_size",
            "self.unpadded_vocab_size = config.vocab_size",
        ),
        (MEDUSA, "org_num_embeddings=self.truncated_vocab_size,", ""),
    )
    args = engine_args("medusa-token-map")
    code = f"import test_upstream_changes as tests; tests.print_medusa_heads({args!r})"
    printed = output(
        sys.executable,
        "-c",
        code,
        path=[*path, Path(__file__).parent],
        env={**CASES["medusa"].env, **OFF},
        standin=True,
    )
    without, with_it = json.loads(printed.rpartition("RESULT ")[2].splitlines()[0])
    assert "AssertionError" in without and with_it == wanted_medusa_tokens(args)


def moved(folder, old, new, *edits):
    """A copy of vLLM in which the module `old` is called `new`."""
    path = edited(folder, ("vllm/version.py", "", ""), *edits)
    (folder / old).rename(folder / new)
    return path


@pytest.mark.parametrize("patch", [pytest.param("logits-types", marks=pytest.mark.slow), "deepseek-vl2"])
def test_a_target_that_has_moved_is_unsupported_and_stops_a_strict_start(patch, tmp_path):
    """The second patch is not needed where vLLM lacks the model, so only vLLM's list of models tells."""
    if patch == "deepseek-vl2":
        path = moved(
            tmp_path, DEEPSEEK, DEEPSEEK.replace("_vl2", "_two"), (REGISTRY, '"deepseek_vl2"', '"deepseek_two"')
        )
    else:
        path = moved(tmp_path, f"{LAYERS}/logits_processor.py", f"{LAYERS}/logits.py")
    code = "import vlm_tp_patch, vllm.model_executor.models"
    strict = run(sys.executable, "-c", code, path=path, standin=True, env={"VLM_TP_PATCH_STRICT": "1"})
    assert strict.returncode == 1 and f"STRICT is on and patch {patch} is unsupported" in strict.stderr
    lenient = run(sys.executable, "-c", code, path=path, standin=True)
    assert lenient.returncode == 0 and lenient.stderr.count(f"patch {patch} is unsupported, so vLLM runs") == 1
