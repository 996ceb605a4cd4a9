"""An error in the shim's own code means stock's way and a line in the log, on all ranks alike. Strict mode stops."""

import asyncio
import functools

import cpu_graphs
import pytest
import torch
import torch.distributed as dist
from architectures.run import always_run_data_parallel
from encoders import Encoder
from faults import inject
from native_models import qwen
from support import OFF, call, engine_args, reference

import vlm_tp_patch
from vlm_tp_patch.harness import RunFailed, compare_logprobs, model_level, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.worker import memory
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.patching.registry import registry

STRICT = {"VLM_TP_PATCH_STRICT": "1"}
TIMM, BACKEND, NATIVE = "deepseek-vl2", "llava-onevision", "own-llava"
# The patches that only save time: a model that has each, and a function of its building and of its calls.
TOWERS = [
    ("own-towers", NATIVE, "integration/encoders/native/tp1_diff.py:compare"),
    ("own-towers", NATIVE, "encoder/unshard.py:FullWeights.gather"),
    ("fast-kernels", NATIVE, "integration/encoders/fast_kernels.py:FastKernels.__init__"),
    ("fast-kernels", NATIVE, "integration/encoders/fast_kernels.py:FastKernels._find_modules"),
    ("deepseek-vl2", TIMM, "integration/encoders/build.py:plan"),
    ("deepseek-vl2", TIMM, "encoder/strategies/data_parallel/tower.py:TowerDataParallel.run_items"),
    pytest.param("transformers-towers", BACKEND, "integration/encoders/build.py:plan", marks=pytest.mark.slow),
    ("transformers-towers", BACKEND, "encoder/executor.py:_Selection._best"),
    pytest.param("openvla", "openvla", "integration/encoders/build.py:plan", marks=pytest.mark.slow),
]
# The patches that run for every model, and a function of each.
EVERYWHERE = {
    "head-padding": "integration/padding/decide.py:_decide",
    "vocab-padding": "integration/padding/vocab.py:apply.<locals>.with_padding",
    "encoder-tp-mode": "integration/encoders/data_flag.py:encoder_tp_mode.<locals>.with_data_flag",
    "image-preparation": "integration/compat/processing.py:pixels",
    "processes": "settings.py:for_workers",
    "rank-check": "integration/worker/rank_check.py:_first_mismatch",
    "compile-cache": "integration/worker/compile_cache.py:_with_our_facts",
    "metrics-engine": "telemetry/counter_file.py:offered",
    "metrics-worker": "integration/worker/metrics.py:report.<locals>.open_the_file",
    "sharded-state": "integration/weights/sharded_state.py:_check_loading_in_place",
    "head-padding-build": "integration/padding/decide.py:head_plan_of",
    "load-check": "integration/compat/config_view.py:VllmConfigView.__init__",
    "act-order-check": "integration/compat/config_view.py:VllmConfigView.__init__",
}


def subject(case):
    return {**qwen(2), "limit_mm_per_prompt": {"image": 4, "video": 0}} if case == NATIVE else engine_args(case)


def _encode(args):
    with model_level.loaded(args) as model:
        encoder = Encoder(model, args)
        encoder.profile()
        features = [encoder.step(encoder.images)[0] for _ in range(2)]
        dist.barrier()  # where the language model's all-reduce would be
    return features, {record.name for record in vlm_tp_patch.status() if record.state == "failed"}


def _encode_with_an_error(args, place, rank):
    always_run_data_parallel()
    inject(place, rank=rank)
    return on_ranks(2, _encode, args)


@functools.cache
def stocks_features(case):
    return call(case, on_ranks, 1, _encode, subject(case), env=OFF).value[0][0]


@pytest.mark.parametrize("rank", [None, 1], ids=["on all ranks", "on one"])
@pytest.mark.parametrize(("patch", "case", "place"), TOWERS)
def test_a_tower_falls_back_to_stock(patch, case, place, rank):
    finished = call(case, _encode_with_an_error, subject(case), place, rank)
    for features, _ in finished.value:
        torch.testing.assert_close(features, stocks_features(case), rtol=1e-4, atol=1e-4)
    alone = rank == 1 and place.endswith("_find_modules")  # its kernels send what stock's do
    assert [failed for _, failed in finished.value] == [set() if alone else {patch}, {patch}]
    assert finished.log.count(f"patch {patch} is failed, so") == 2 - alone and "Injected" in finished.log


@pytest.mark.parametrize(("patch", "case", "place"), [TOWERS[0], TOWERS[1], TOWERS[3], TOWERS[5]])
def test_strict_mode_makes_a_towers_error_fatal(patch, case, place):
    with pytest.raises(RunFailed) as failure:
        call(case, _encode_with_an_error, subject(case), place, 1, env=STRICT)
    assert not failure.value.hung and f"STRICT is on and patch {patch} is failed" in failure.value.log


def _generate_with_errors(places, args, prompts):
    import pickle

    inject(*places)
    config = runners.engine_config(args)
    pickle.dumps(config.parallel_config), config.compile_factors()  # as for a spawned worker, and a compiled model
    return runners.generate({**args, "disable_log_stats": False}, prompts)


def test_an_engine_answers_though_every_patch_on_its_way_raises():
    job = _generate_with_errors, list(EVERYWHERE.values()), engine_args(BACKEND), CASES[BACKEND].prompts()
    finished = call(BACKEND, *job)
    compare_logprobs(reference(BACKEND), finished.value)
    assert [patch for patch in EVERYWHERE if f"patch {patch} is failed, so" not in finished.log] == []


@pytest.mark.parametrize("patch", ["head-padding", "vocab-padding"])
def test_strict_mode_makes_any_other_error_fatal(patch):
    with pytest.raises(RunFailed) as failure:
        call(BACKEND, _generate_with_errors, [EVERYWHERE[patch]], engine_args(BACKEND), [], env=STRICT)
    assert not failure.value.hung and f"STRICT is on and patch {patch} is failed" in failure.value.log


def _meetings_after_a_rollback(args):
    from vllm.v1.worker import gpu_worker

    with model_level.loaded(args):
        registry.fail("fast-kernels", RuntimeError())
    seams = gpu_worker.Worker.determine_available_memory, gpu_worker.measure_kv_cache_blocks
    stay = [any(edit.after is seam for edit in registry.edits()) for seam in seams]
    vlm_tp_patch.uninstall()
    return stay, registry.edits()


def test_a_rank_that_drops_its_kernels_alone_still_sizes_the_kv_cache_with_its_peers():
    """tests/gpu/integration/test_memory.py starts such an engine."""
    assert call(NATIVE, on_ranks, 1, _meetings_after_a_rollback, qwen(2)).value == [([True] * 2, [])]


def _counts_after_errors(args):
    """Return the encoder's calls after a question to the engine that fails, and after one that does not."""
    from prometheus_client import REGISTRY
    from vllm import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def calls(llm):
        await llm.do_log_stats()
        await asyncio.sleep(1)
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == "vlm_tp_patch_encoder_calls_total")

    async def main():
        llm = AsyncLLM.from_vllm_config(runners.engine_config(args))
        request = {"prompt": "<image>", "multi_modal_data": {"image": pattern(60, 45, 0)}}
        async for _ in llm.generate(request, SamplingParams(max_tokens=1, temperature=0), "0"):
            pass
        with Edits() as edits:
            edits.wrap(type(llm.engine_core), "_call_utility_async", lambda *_, **__: 1 / 0)
            first = await calls(llm)
        second = await calls(llm)
        inject("integration/worker/metrics.py:_add")
        await calls(llm)
        return first, second

    return asyncio.run(main())


def test_the_metrics_outlast_an_engines_error_and_vllms_log_outlasts_theirs():
    finished = call(TIMM, _counts_after_errors, engine_args(TIMM))
    assert finished.value == (0, 1) and "patch metrics is failed, so" in finished.log


def _offline_with_an_error(args, place):
    inject(place)
    llm = runners.start_engine({**args, "disable_log_stats": False})
    return runners.ask(llm, CASES[TIMM].prompts()[:1]), llm.get_metrics()


@pytest.mark.slow
@pytest.mark.parametrize(("patch", "function"), [("metrics-worker", "_time_the_encoder"), ("metrics-offline", "_add")])
def test_an_offline_engine_answers_and_has_vllms_metrics_though_ours_raise(patch, function):
    finished = call(TIMM, _offline_with_an_error, engine_args(TIMM, 1), f"integration/worker/metrics.py:{function}")
    answers, metrics = finished.value
    compare_logprobs(reference(TIMM)[:1], answers)
    assert any(metric.name.startswith("vllm:") for metric in metrics) and f"patch {patch} is failed, so" in finished.log


def _sample_while_rank_1_runs_out_of_memory(args):
    """The sample for the CUDA graphs goes through stock's sharded tower, with its all-reduces."""

    def run_out(*_):
        raise torch.OutOfMemoryError("no room")

    with model_level.loaded(args) as model:
        cpu_graphs.install()
        if dist.get_rank():
            model.visual.blocks[1].mlp.forward = run_out
        for reservation in memory.reservations_of(model):
            reservation.take(2**40)
        dist.barrier()


def test_one_ranks_error_between_all_reduces_ends_the_start():
    with pytest.raises(RunFailed) as failure:
        call(NATIVE, on_ranks, 2, _sample_while_rank_1_runs_out_of_memory, qwen(2), timeout=60)
    assert not failure.value.hung and "no room" in failure.value.log and "free its peers" in failure.value.log
