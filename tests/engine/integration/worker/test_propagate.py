"""The shim reaches every process that vLLM starts."""

import json
import os
import pickle
import re
import secrets
import sys
from pathlib import Path

import pytest
import work
from support import OFF, call, engine_args, reference, run

import vlm_tp_patch
from vlm_tp_patch.harness import compare_logprobs, environment, runners
from vlm_tp_patch.harness.cases import CASES

COUNTED = "['encoder_calls', ['weights'], "
SCRIPT = """
import os, pickle, sys
if __name__ == "__main__":  # so that a spawned worker does not run the import again
    os.environ.update({variables})
    import vlm_tp_patch
    import work
    from vlm_tp_patch.harness import runners
    engine_args, prompts = pickle.load(open(sys.argv[1], "rb"))
    llm = runners.start_engine(engine_args)
    work.begin()
    pickle.dump(runners.ask(llm, prompts), open(sys.argv[1], "wb"))
    if hasattr(llm.llm_engine, "engine_core"):  # what an API server asks for its metrics
        print(llm.llm_engine.engine_core.call_utility("vlm_tp_patch_counts"), flush=True)
    os._exit(0)
"""


def run_script(name, folder, *before, env=None, variables=None, **changes):
    """A user's program with `import vlm_tp_patch` above its vLLM code, in a fresh interpreter."""
    script, job = folder / "script.py", folder / "job"
    script.write_text(SCRIPT.format(variables=variables or {}))
    job.write_bytes(pickle.dumps((engine_args(name, **changes), CASES[name].prompts())))
    env = {**CASES[name].env, "WORK": folder / "work", **(env or {})}
    done = run(*before, sys.executable, script, job, standin=True, env=env)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log[-8000:]
    compare_logprobs(reference(name), pickle.loads(job.read_bytes()))
    return log


@pytest.mark.slow
def test_spawned_workers_when_vllm_plugins_lists_only_others(tmp_path):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_PLUGINS": "lora_filesystem_resolver"}
    env["VLLM_LORA_RESOLVER_CACHE_DIR"] = tmp_path
    assert COUNTED in run_script("deepseek-vl2", tmp_path, env=env, variables={"VLM_TP_PATCH_MODE": "weights"})
    work.assert_divided(tmp_path / "work", "deepseek-vl2", "weights")


@pytest.mark.vllm("0.5.4")
def test_spawned_workers_without_plugins(tmp_path):
    log = run_script("chameleon-30b", tmp_path, env={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"})
    assert log.count("stock adds the last residual twice") == 2


def test_ray_workers_of_a_cluster_that_was_started_without_our_variables(tmp_path):
    """In a network namespace that has only loopback. vLLM is told not to copy our variables, as older ones don't."""
    ours = ["VLM_TP_PATCH", "VLM_TP_PATCH_MODE"]
    (tmp_path / "ray_non_carry_over_env_vars.json").write_text(json.dumps(ours))
    ray = f"{Path(sys.executable).with_name('ray')} start --head --node-ip-address=127.0.0.1 --include-dashboard=false"
    ray += f" --num-cpus=1 --num-gpus=2 --object-store-memory=200000000 --temp-dir={environment.scratch()}/ray"
    before = ["unshare", "-rn", "sh", "-c", f'ip link set lo up && {ray} && exec "$@"', "sh"]
    env = {"VLLM_CONFIG_ROOT": tmp_path, "CUDA_VISIBLE_DEVICES": None, "VLLM_PLUGINS": "none", "RAY_DEDUP_LOGS": "0"}
    env.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    env.update(RAY_ADDRESS="127.0.0.1:6379", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # the last keeps it on loopback
    options = {"env": env, "variables": {"VLM_TP_PATCH_MODE": "weights"}, "distributed_executor_backend": "ray"}
    log = run_script("deepseek-vl2", tmp_path, *before, **options)
    assert len(set(re.findall(r"RayWorker\w* pid=(\d+).*vision: weights mode on 2 ranks", log))) == 2, log
    assert COUNTED in log
    work.assert_divided(tmp_path / "work", "deepseek-vl2", "weights")


def _import_late(args):
    llm = runners.start_engine(args)
    del os.environ["VLM_TP_PATCH"]
    vlm_tp_patch.install()
    return next(record.reason for record in vlm_tp_patch.status() if record.name == "processes"), bool(llm)


def test_a_late_import_warns_that_the_engine_stays_unpatched():
    args = engine_args("deepseek-vl2", 1)
    finished = call("deepseek-vl2", _import_late, args, env=OFF)
    warning = "an engine was started before vlm_tp_patch was switched on and stays unpatched"
    assert warning in finished.value[0] and warning in finished.log
