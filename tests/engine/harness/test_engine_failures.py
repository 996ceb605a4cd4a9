"""The cause of a real engine's failure is found in its log."""

import os
import shutil
import signal
import sys

import pytest
from support import COMMAND, OFF, call, engine_args, run

from vlm_tp_patch.harness import RunFailed, causes, runners

CASE = "chameleon"
TRUNCATED = "SafetensorError: Error while deserializing header"
EVERY_RELEASE = pytest.mark.vllm("0.5.4", "0.9.2", "newest")


def failure_of(function, *args):
    with pytest.raises(RunFailed) as failure:
        call(CASE, function, *args, env={**OFF, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"})
    return failure.value


@pytest.fixture
def truncated(tmp_path):
    model = shutil.copytree(engine_args(CASE)["model"], tmp_path / "model")
    os.truncate(model / "model.safetensors", 999)
    return str(model)


def _start_after_a_harmless_error(args):
    from vllm.logger import init_logger

    try:
        import a_plugin_that_is_missing  # noqa: F401
    except ImportError:
        init_logger("vllm.plugins").exception("Failed to load plugin")
    runners.start_engine(args)


@EVERY_RELEASE
def test_a_workers_error_is_found_behind_the_engines_and_after_a_harmless_one(truncated):
    failure = failure_of(_start_after_a_harmless_error, engine_args(CASE, model=truncated))
    assert "a_plugin_that_is_missing" in failure.log
    assert all(text.startswith(TRUNCATED) for text in (str(failure), causes.cause(failure), causes.in_log(failure.log)))


@EVERY_RELEASE
def test_a_refused_configuration_is_one_sentence():
    failure = failure_of(runners.start_engine, engine_args(CASE, tp=7))
    sentence = "ValueError: Total number of attention heads (4) must be divisible by tensor parallel size (7)."
    assert str(failure) == causes.cause(failure) == causes.in_log(failure.log) == sentence


def test_each_refused_field_is_named_with_its_value():
    failure = failure_of(runners.start_engine, engine_args(CASE, gpu_memory_utilization=7, kv_cache_dtype="x"))
    assert causes.cause(failure) == causes.in_log(failure.log)
    assert "gpu_memory_utilization: Input should be less than or equal to 1 (got 7); cache_dtype: " in str(failure)


def _die(worker):
    if worker.rank:
        os.kill(os.getpid(), signal.SIGKILL)


def _kill_a_worker(args):
    runners.start_engine(args).collective_rpc(_die)


@pytest.mark.slow
def test_a_killed_worker_is_named():
    assert "Worker-1 was killed by SIGKILL" in causes.cause(failure_of(_kill_a_worker, engine_args(CASE)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, cause",
    [
        (["--enforce-eager", "--dtype=float32", "--max-model-len=512"], TRUNCATED),
        (["--api-kye", "hunter2"], "vllm: error: unrecognized arguments: --api-kye"),
    ],
)
def test_the_log_of_vllm_serve(options, cause, truncated):
    vllm = sys.executable, os.path.join(os.path.dirname(COMMAND), "vllm")
    done = run(*vllm, "serve", truncated, "--host=127.0.0.1", "--port=0", *options, standin=True, timeout=300)
    found = causes.in_log(done.stdout + done.stderr)
    assert done.returncode and found.startswith(cause) and "hunter2" not in found
