"""Ranks that differ or fail stop with a reason; they never wait for ever."""

import os
import shutil
import sys
import time

import pytest
import torch.distributed as dist
from support import call, engine_args, reference, towers_of

import vlm_tp_patch
from vlm_tp_patch import build_id
from vlm_tp_patch.encoder import tower
from vlm_tp_patch.encoder.fused import patch_embed
from vlm_tp_patch.harness import RunFailed, compare_logprobs, model_level, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.ranks import on_ranks

CASE = "deepseek-vl2"


def is_rank(rank):
    return dist.is_initialized() and dist.get_rank() == rank


def without_the_shim():
    vlm_tp_patch.uninstall()


def another_build():
    """The same version, with one line more in one module."""
    copy = shutil.copytree(os.path.dirname(vlm_tp_patch.__file__), f"{os.environ['TMPDIR']}/build-{os.getpid()}")
    with open(f"{copy}/settings.py", "a") as file:
        file.write("# changed\n")
    build_id.__file__ = f"{copy}/build_id.py"
    build_id.build_id.cache_clear()


def another_mode():
    os.environ["VLM_TP_PATCH_MODE"] = "weights"
    vlm_tp_patch.install()


def another_timm():
    folder = os.path.join(os.environ["VLLM_CACHE_ROOT"], "other-timm")
    os.makedirs(f"{folder}/timm-0.1.dist-info", exist_ok=True)
    with open(f"{folder}/timm-0.1.dist-info/METADATA", "w") as file:
        file.write("Name: timm\nVersion: 0.1\n")
    sys.path.insert(0, folder)


def _start_with_an_odd_worker(args, change, rank):
    """Workers are forked, so this wrapper is the first thing that each of them runs."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    stock = WorkerProc.worker_main

    def worker_main(*arguments, **options):
        if options["rank"] == rank:
            change()
        stock(*arguments, **options)

    WorkerProc.worker_main = staticmethod(worker_main)
    runners.start_engine(args)


@pytest.mark.parametrize(
    "change, rank, message",
    [
        pytest.param(without_the_shim, 1, "rank 0 runs vlm_tp_patch, but rank 1 does not", marks=pytest.mark.slow),
        (without_the_shim, 0, "rank 1 runs vlm_tp_patch, but rank 0 does not"),
        (another_build, 1, "ranks differ in vlm_tp_patch version"),
        (another_mode, 0, "ranks differ in VLM_TP_PATCH_MODE"),
        (another_timm, 1, "ranks differ in timm version"),
    ],
)
def test_ranks_that_disagree_stop_within_a_minute(change, rank, message):
    with pytest.raises(RunFailed) as failure:
        call(CASE, _start_with_an_odd_worker, engine_args(CASE), change, rank, timeout=60)
    assert not failure.value.hung and message in failure.value.log


def _generate_while_a_split_fails(args, prompts):
    stock = patch_embed.plan

    def plan(model):  # by now this rank has made its shards
        if is_rank(1):
            raise MemoryError("no room")
        return stock(model)

    patch_embed.plan = plan
    return runners.generate(args, prompts)


def test_a_split_that_fails_on_one_rank_is_dropped_on_all():
    job = _generate_while_a_split_fails, engine_args(CASE), CASES[CASE].prompts()
    run = call(CASE, *job, env={"VLM_TP_PATCH_MODE": "weights"})
    compare_logprobs(reference(CASE), run.value)
    assert run.log.count("patch deepseek-vl2 is failed, so") == 2  # one warning from each rank
    assert "failed on rank 1: MemoryError: no room" in run.log and not towers_of(run)

    with pytest.raises(RunFailed) as failure:
        call(CASE, *job, env={"VLM_TP_PATCH_STRICT": "1"})
    assert not failure.value.hung and "VLM_TP_PATCH_STRICT is on and patch deepseek-vl2 is failed" in failure.value.log


def _load_while_a_patch_fails(args):
    from vlm_tp_patch.integration.encoders import timm_models

    stock = timm_models.deepseek_vl2

    def halfway(module, edits):
        stock(module, edits)
        if is_rank(1):
            raise KeyError("halfway")

    timm_models.deepseek_vl2 = halfway
    with model_level.loaded(args) as model:
        record = next(record for record in vlm_tp_patch.status() if record.name == CASE)
        return record.state, record.reason, tower.tower_of(model.vision), type(model.vision.blocks[0].mlp.fc1).__name__


def test_a_patch_that_fails_halfway_on_one_rank_is_rolled_back_on_all():
    first, second = call(CASE, on_ranks, 2, _load_while_a_patch_fails, engine_args(CASE)).value
    assert first == ("failed", "on rank 1: KeyError: 'halfway'", None, "ColumnParallelLinear")
    assert second == ("failed", "KeyError: 'halfway'", None, "ColumnParallelLinear")


def _generate_while_the_encoder_raises(args, prompts, rank):
    from timm.layers import Mlp

    flag, stock = os.path.join(os.environ["VLLM_CACHE_ROOT"], f"raise-{os.getpid()}"), tower.Tower.run

    def run(self, *arguments):
        def explode(*_):
            raise ArithmeticError("a bad kernel")

        if is_rank(rank) and os.path.exists(flag):
            next(m for m in self.model.modules() if isinstance(m, Mlp)).fc2.register_forward_pre_hook(explode)
        return stock(self, *arguments)

    tower.Tower.run = run
    llm = runners.start_engine(args)
    open(flag, "w").close()
    start = time.monotonic()
    try:
        runners.ask(llm, prompts)
    except Exception:
        return time.monotonic() - start


@pytest.mark.parametrize(
    "mode, rank", [("data", 1), ("weights", 1), pytest.param("weights", 0, marks=pytest.mark.slow)]
)
def test_an_error_in_one_ranks_encoder_ends_the_request(mode, rank):
    job = _generate_while_the_encoder_raises, engine_args(CASE), CASES[CASE].prompts(), rank
    run = call(CASE, *job, env={"VLM_TP_PATCH_MODE": mode}, timeout=120)
    assert run.value is not None and "a bad kernel" in run.log
