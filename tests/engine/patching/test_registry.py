"""The patch mechanism: states, and installing in any order."""

import importlib
import json
import os
import sys

import pytest
from support import COMMAND, OFF, call, engine_args, output, python

import vlm_tp_patch
from vlm_tp_patch.harness import model_level, process
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.catalog import PATCHES
from vlm_tp_patch.patching.modules import target_of
from vlm_tp_patch.patching.registry import registry

EVERY = pytest.mark.vllm("0.5.4", "0.8.5", "0.9.2", "newest")
STATES = "import json, vlm_tp_patch; print(json.dumps({r.name: r[1:] for r in vlm_tp_patch.status()}))"


def import_targets():
    return [importlib.import_module(target) for target in filter(None, map(target_of, PATCHES))]


def states():
    return {record.name: record.state for record in vlm_tp_patch.status()}


@EVERY
def test_import_and_status_load_nothing_heavy():
    code = "import sys, vlm_tp_patch; vlm_tp_patch.status(); print(*{m.split('.')[0] for m in sys.modules})"
    assert {"torch", "timm", "vllm", "transformers", "numpy"}.isdisjoint(python(code).split())


def test_states_before_vllm_is_imported():
    found = json.loads(python(STATES, env={"VLM_TP_PATCH_SKIP": " OpenVLA , minicpm_v,"}))
    assert found["deepseek-vl2"][0] == "pending"
    assert found["openvla"][0] == found["minicpm-v"][0] == "skipped"
    assert found["chameleon-logits"][0] == "not-needed" and "0.28 is the last" in found["chameleon-logits"][1]
    assert found["medusa-logits"][0] == "not-needed" and "is the last release" in found["medusa-logits"][1]


@EVERY
def test_status_is_the_same_whether_vllm_comes_first_or_second():
    def after_vllm():
        return process.call(_states_when_installed_late, env=OFF).value

    report = json.loads(output(COMMAND, "status", "--json", standin=True))
    assert {patch["name"]: patch["state"] for patch in report["patches"]} == after_vllm()
    assert {patch["state"] for patch in report["patches"]} == {"applied", "not-needed"}
    assert report["untested"] is False


def _states_when_installed_late():
    import_targets()
    del os.environ["VLM_TP_PATCH"]
    vlm_tp_patch.install()
    return states()


def _attributes():
    """Every global of every vLLM and timm module, and every attribute and annotation of their classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if module and name.split(".")[0] in ("vllm", "timm") else ():
            if isinstance(value, type) and value.__module__ == name:
                for member, inner in list(vars(value).items()):
                    found[name, key, member] = inner
                    notes = inner if member == "__annotations__" else getattr(inner, "__annotations__", None)
                    if isinstance(notes, dict):
                        found.update({(name, key, member, k): v for k, v in notes.items()})
            if callable(value):
                found[name, key] = value
    return found


def _install_and_uninstall():
    def changed():
        now = _attributes()
        return {key for key in {*stock, *now} if now.get(key) is not stock.get(key)}

    def cycle():
        vlm_tp_patch.install()
        vlm_tp_patch.install()
        during, state = changed(), states()
        vlm_tp_patch.uninstall()
        return during, state, changed()

    import_targets()
    del os.environ["VLM_TP_PATCH"]
    stock = {}
    cycle()  # the patches' own imports add modules
    stock = _attributes()
    return cycle(), cycle(), os.environ.get("VLM_TP_PATCH"), set(states().values())


@EVERY
def test_uninstall_restores_every_attribute():
    first, second, switch, final = process.call(_install_and_uninstall, env=OFF).value
    assert first == second and len(first[0]) > 5 and first[2] == set()
    assert not any(key[0].startswith("timm") for key in first[0])
    assert switch is None and final == {"skipped"}


def _give_up_one_of_chameleons_patches(args):
    from vllm.model_executor.models.chameleon import ChameleonForConditionalGeneration as model_class

    owners = [edit.owner for edit in registry.edits() if edit.holder is model_class and edit.name == "__init__"]
    registry.give_up("chameleon-norm-loader", "failed", "a test")
    with model_level.loaded(args) as model:
        dtype = model.config.torch_dtype
    vlm_tp_patch.uninstall()
    return owners, str(dtype), hasattr(model_class.__init__, "__wrapped__"), registry.edits()


@pytest.mark.vllm("0.9.2")
def test_giving_up_a_patch_leaves_the_others_on_the_same_method():
    job = on_ranks, 1, _give_up_one_of_chameleons_patches, engine_args("chameleon-dtype")
    owners = ["chameleon-norm-loader", "chameleon-swin-norm", "chameleon-image-dtype"]
    assert call("chameleon-dtype", *job).value == [(owners, "torch.float32", False, [])]


def _reload():
    def depth():
        count, function = 0, module.DeepseekVLV2ForCausalLM.__init__
        while hasattr(function, "__wrapped__"):
            count, function = count + 1, function.__wrapped__
        return count

    module = importlib.import_module("vllm.model_executor.models.deepseek_vl2")
    depths = [depth()]
    importlib.reload(vlm_tp_patch)
    depths.append(depth())
    state = states()["deepseek-vl2"]
    vlm_tp_patch.uninstall()
    return state, [count - depth() for count in depths]


def test_reloading_the_package_patches_once():
    assert process.call(_reload).value == ("applied", [1, 1])


def _import_from_threads():
    from concurrent.futures import ThreadPoolExecutor

    def load(name):
        if name:
            return importlib.import_module(f"vllm.model_executor.models.{name}")
        return vlm_tp_patch.install()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load, ["deepseek_vl2", "", "deepseek_vl2", "openvla"]))
    return registry.state("deepseek-vl2"), registry.state("openvla")


def test_threads_importing_at_once():
    assert process.call(_import_from_threads, timeout=90).value == ("applied", "applied")
    code = """
import sys, threading
threads = [threading.Thread(target=__import__, args=[name]) for name in ("vlm_tp_patch", "vllm.outputs") * 2]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(sys.modules["vlm_tp_patch"]._registry.state("output-types"))
"""
    assert python(code, standin=True, timeout=120) == "not-needed"
