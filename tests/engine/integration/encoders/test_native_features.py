"""vLLM's own towers in the default mode, beside vLLM's other features: each is handled, or sharing steps aside."""

import functools
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wrapt
from architectures import run
from encoders import Encoder
from native_models import qwen
from quantized import FP8, save_llava, use_plain_kernels
from safetensors.torch import load_file
from support import OFF

from vlm_tp_patch.harness import model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.encoders.fast_kernels import fast_kernels_of
from vlm_tp_patch.integration.encoders.native.encoder import native_encoder_of
from vlm_tp_patch.telemetry.records import DATA_PARALLEL, STOCK

PRUNED = {"video_pruning_rate": 0.5}


def _play(story, args):
    with model_level.loaded(args) as model:
        return story(Encoder(model, args))


def _sharing(size, *job):
    run.always_run_data_parallel()
    return on_ranks(size, *job)


def check(story, splits, stocks_story=None, **changes):
    """`story` returns its steps. On both ranks they have the features of stock on one, and these splits."""
    args = {**qwen(2), **changes}
    (wanted,) = process.call(on_ranks, 1, _play, stocks_story or story, args, env=OFF, timeout=120).value
    finished = process.call(_sharing, 2, _play, story, args, timeout=120)
    for steps in finished.value:
        assert_features(steps, wanted)
        assert [split for _, own in steps for split in own] == splits
    return finished.log


def assert_features(steps, wanted):
    torch.testing.assert_close([own for own, _ in steps], [own for own, _ in wanted], rtol=1e-4, atol=1e-4)


def _twice(encoder):
    encoder.profile()
    return [encoder.step(encoder.images), encoder.step(encoder.images)]


@functools.cache
def _stocks_twice():
    return process.call(on_ranks, 1, _play, _twice, qwen(2), env=OFF, timeout=120).value[0]


def _videos_and_images(encoder):
    encoder.profile()
    return [encoder.step(encoder.videos), encoder.step([*encoder.videos, *encoder.images])]


def test_an_encoder_that_needs_the_language_models_embedding():
    """As Qwen3-VL's does when it prunes a video. The next call finds the tower as it was."""
    log = check(_videos_and_images, [STOCK, STOCK, DATA_PARALLEL], **PRUNED)
    assert "video runs as on stock, because it calls a collective" in log


def _with_a_fault_on_the_last_rank(fault, encoder):
    """It shows only while the tower is whole."""

    def hook(layer, _, output):
        return fault(output) if layer.tp_size == 1 and dist.get_rank() == 1 else None

    encoder.model.visual.merger.linear_fc2.register_forward_hook(hook)
    return _twice(encoder)


def _run_out_of_memory(_):
    raise torch.OutOfMemoryError("no room")


def _double(output):
    return 2 * output[0], output[1]


@pytest.mark.parametrize(
    ("fault", "reason"), [(_run_out_of_memory, "OutOfMemoryError: no room"), (_double, "gave other features")]
)
def test_a_whole_tower_that_fails_or_is_wrong_on_one_rank_is_not_used(fault, reason):
    story = functools.partial(_with_a_fault_on_the_last_rank, fault)
    finished = process.call(_sharing, 2, _play, story, qwen(2), timeout=120)
    for steps in finished.value:
        assert_features(steps, _stocks_twice())
        assert steps[0][1] == [STOCK]
    assert reason in finished.log


def _with_a_hook_that_calls(collective, encoder):
    """It is added after the trials."""
    from vllm.distributed import get_world_group

    def hook(*_):
        get_world_group().barrier() if collective == "vllm" else dist.barrier()

    steps = _twice(encoder)
    encoder.model.visual.merger.register_forward_hook(hook)
    return [*steps, encoder.step(encoder.images)]


@pytest.mark.parametrize("collective", ["vllm", "torch"])
def test_a_hook_that_calls_a_collective_runs_on_every_rank(collective):
    log = check(functools.partial(_with_a_hook_that_calls, collective), [DATA_PARALLEL, DATA_PARALLEL, STOCK])
    assert "calls a collective, which needs every rank" in log


def _slightly_off_while_whole(error, encoder):
    def hook(layer, _, output):
        return (output[0] * (1 + error), output[1]) if layer.tp_size == 1 else None

    for merger in encoder.model.visual.merger, *encoder.model.visual.deepstack_merger_list:
        merger.linear_fc2.register_forward_hook(hook)
    return _twice(encoder)


@pytest.mark.parametrize(("error", "split"), [(0, DATA_PARALLEL), (0.05, STOCK)])
def test_in_half_precision_a_shared_call_may_differ_by_rounding_only(error, split):
    story, args = functools.partial(_slightly_off_while_whole, error), {**qwen(2), "dtype": "bfloat16"}
    for steps in process.call(_sharing, 2, _play, story, args, timeout=120).value:
        assert [own for _, own in steps] == [[split]] * 2


def _with_embeddings_and_cache_hits(encoder):
    from vllm.multimodal.inputs import MultiModalKwargsItems

    (_, first), *_ = encoder.images
    grid = first["image_grid_thw"].data[None]
    width = encoder.model.visual.out_hidden_size
    embeds = torch.randn(int(grid.prod()) // 4, width, generator=torch.Generator().manual_seed(0))
    fields = {"image_embeds": embeds, "image_grid_thw": grid}
    from vllm.multimodal import MULTIMODAL_REGISTRY

    processor = MULTIMODAL_REGISTRY.create_processor(runners.engine_config(encoder.args).model_config)
    (item,) = MultiModalKwargsItems.from_hf_inputs(fields, processor._get_mm_fields_config(fields, {}))["image"]
    sent = "image", item
    encoder.profile()
    steps = [encoder.step(items) for items in ([sent, sent], [sent, encoder.images[0]], [sent, *encoder.images, sent])]
    for hits in "02", "023":
        encoder.runner.encoder_cache.encoder_outputs.update(dict.fromkeys(hits, embeds))
        steps.append(encoder.step(encoder.images))
    return steps


def test_precomputed_embeddings_and_cached_features_are_no_work_to_share():
    check(_with_embeddings_and_cache_hits, [STOCK, STOCK, DATA_PARALLEL, DATA_PARALLEL, STOCK], enable_mm_embeds=True)


def _without_profiling(encoder):
    return [encoder.step(encoder.images[:1] * count) for count in (2, 4, 4, 3)]


def test_without_profiling_no_shared_call_needs_more_memory_than_an_earlier_one():
    check(_without_profiling, [STOCK, STOCK, DATA_PARALLEL, DATA_PARALLEL], skip_mm_profiling=True)


def _reloading(encoder):
    """By vLLM's own steps, which replace each parameter for a while. Waking from deep sleep takes the same."""
    from vllm.model_executor.model_loader import reload

    before, _ = _twice(encoder)
    stored = load_file(Path(encoder.args["model"]) / "model.safetensors")
    reload.initialize_layerwise_reload(encoder.model)
    encoder.model.load_weights((name, weight.flip(0)) for name, weight in stored.items())
    reload.finalize_layerwise_reload(encoder.model, runners.engine_config(encoder.args).model_config)
    after = encoder.step(encoder.images)
    assert not torch.allclose(before[0][0], after[0][0], atol=0.01)
    return [before, after]


def test_the_replica_follows_a_reload():
    check(_reloading, [DATA_PARALLEL, DATA_PARALLEL])


def _saving(folder, encoder):
    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

    _twice(encoder)
    ShardedStateLoader.save_model(encoder.model, str(folder))


def test_saved_shards_are_stocks_and_are_shared_from(tmp_path):
    ours, stocks = (
        shutil.copytree(qwen(2)["model"], tmp_path / name, ignore=lambda *_: ["model.safetensors"]) for name in "ab"
    )
    process.call(_sharing, 2, _play, functools.partial(_saving, ours), qwen(2), timeout=120)
    process.call(on_ranks, 2, _play, functools.partial(_saving, stocks), qwen(2), env=OFF, timeout=120)
    for rank in range(2):
        name = f"model-rank-{rank}-part-0.safetensors"
        assert (ours / name).read_bytes() == (stocks / name).read_bytes()
    args = {**qwen(2), "model": str(stocks), "load_format": "sharded_state"}
    for steps in process.call(_sharing, 2, _play, _twice, args, timeout=120).value:
        assert_features(steps, _stocks_twice())
        assert steps[1][1] == [DATA_PARALLEL]


def _in_two_groups(args, stages):
    """Four ranks, as two stages or two replicas. The second group encodes nothing, so it must not be waited for."""
    from vllm import distributed

    config = runners.engine_config({**args, "tensor_parallel_size": 2, "pipeline_parallel_size": stages})
    with model_level.current(config), torch.no_grad():
        distributed.init_distributed_environment(4, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
        distributed.ensure_model_parallel_initialized(2, stages)
        model = model_level.get_model(config)
        return _twice(Encoder(model, args)) if dist.get_rank() < 2 else bool(native_encoder_of(model))


@pytest.mark.parametrize("stages", [1, 2])
def test_pipeline_stages_and_replicas(stages):
    *first, third, fourth = process.call(_sharing, 4, _in_two_groups, qwen(2), stages, timeout=120).value
    for steps in first:
        assert_features(steps, _stocks_twice())
        assert steps[1][1] == [DATA_PARALLEL]
    assert third == fourth == (stages == 1)


def _encoder_only(args):
    """vLLM refuses the option on a CPU, but builds such a model."""
    config = runners.engine_config({**args, "tensor_parallel_size": 2})
    config.model_config.multimodal_config.mm_encoder_only = True
    with model_level.current(config), torch.no_grad():
        model_level.join_groups()
        model = model_level.get_model(config)
        assert not list(model.language_model.parameters())
        return _twice(Encoder(model, args))


def test_a_model_without_its_language_model():
    for steps in process.call(_sharing, 2, _encoder_only, qwen(2), timeout=120).value:
        assert_features(steps, _stocks_twice())
        assert steps[1][1] == [DATA_PARALLEL]


def _acts(args, plain_kernels=False):
    """Whether own-towers does, and fast-kernels."""
    if plain_kernels:
        use_plain_kernels()
    if args.pop("enable_tower_connector_lora", False):  # vLLM refuses the option on a CPU, but builds such a model

        def enable(original, _, given, named):
            config = original(*given, **named)
            config.lora_config.enable_tower_connector_lora = True
            return config

        wrapt.wrap_function_wrapper(model_level, "engine_config", enable)
    with model_level.loaded({**args, "load_format": "dummy"}) as model:
        return bool(native_encoder_of(model)), bool(fast_kernels_of(model))


@pytest.mark.parametrize(
    ("changes", "env", "reason", "has_kernels"),
    [
        ({"compilation_config": {"cudagraph_mm_encoder": True}}, {}, "its own CUDA graphs", False),
        ({"compilation_config": {"compile_mm_encoder": True}}, {}, "compiles the encoder", False),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT", False),
        ({"enable_lora": True, "enable_tower_connector_lora": True}, {}, "adapters may change the tower", False),
        ({"cpu_offload_gb": 1}, {}, "offloaded", False),
    ],
)
def test_it_steps_aside(changes, env, reason, has_kernels):
    finished = process.call(on_ranks, 2, _acts, {**qwen(2), **changes}, env=env, timeout=120)
    assert finished.value == [(False, has_kernels)] * 2
    assert any("own-towers runs nothing data-parallel" in line and reason in line for line in finished.log.splitlines())


def test_it_steps_aside_for_a_quantized_tower(tmp_path):
    args = process.call(save_llava, tmp_path, FP8, 2, env=OFF).value
    finished = process.call(on_ranks, 2, _acts, {**args, "model_impl": "vllm"}, True, timeout=120)
    assert [shares for shares, _ in finished.value] == [False] * 2 and "are quantized" in finished.log
