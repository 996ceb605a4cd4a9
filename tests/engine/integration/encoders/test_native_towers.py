"""vLLM's own towers: whole on each rank, with their items shared, in data mode or where TP does not divide them."""

import functools
import inspect

import numpy as np
import pytest
import torch
from fixed_rates import with_link
from native_models import as_published, native, qwen
from qwen import PLACEHOLDER
from support import OFF, call, engine_args

from vlm_tp_patch.harness import Answer, RunFailed, compare_logprobs, environment, model_level, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.weights import layout
from vlm_tp_patch.integration.worker import memory
from vlm_tp_patch.telemetry.records import CallRecord

DATA, SMALL_CACHE = {"VLM_TP_PATCH_MODE": "data"}, {"VLM_TP_HARNESS_KV_MB": "64"}
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


class Counting:
    """Counts the tokens that pass through a tower's last linear layer."""

    def watch(self):
        model = self.get_model()
        layers = model.get_submodule(model._tower_model_names[0]).modules()
        *_, layer = (own for own in layers if "Linear" in type(own).__name__)
        layer.register_forward_pre_hook(lambda _, x: self.tokens.append(x[0].shape[:-1].numel()))
        self.tokens = []

    def counted(self):
        total, self.tokens = sum(self.tokens), []
        return total

    def spare(self, available):
        return memory.spare_bytes(self, available)


def _serve(args, requests):
    """Each request's answer, and the tokens that each rank's tower saw for it."""
    from vllm import SamplingParams

    llm = runners.start_engine({**args, "worker_extension_cls": f"{__name__}.Counting"})
    llm.collective_rpc("watch")
    answers, tokens = [], []
    for text, media in requests:
        sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5)
        (out,) = llm.generate({"prompt": text, "multi_modal_data": media}, sampling, use_tqdm=False)[0].outputs
        steps = [{token: own.logprob for token, own in step.items()} for step in out.logprobs]
        answers.append(Answer(list(out.token_ids), out.text, steps))
        tokens.append(llm.collective_rpc("counted"))
    return answers, tokens


def beside_stock(args, requests, env, stock_tp=2, link="free"):
    """The patched run, and for each request its ranks' parts of the tokens that a rank of stock sees."""
    stock = process.call(_serve, {**args, "tensor_parallel_size": stock_tp}, requests, env={**SMALL_CACHE, **OFF})
    run = process.call(
        with_link, link, _serve, {**args, "tensor_parallel_size": 2}, requests, env={**SMALL_CACHE, **env}
    )
    compare_logprobs(stock.value[0], run.value[0])
    return run, [[own / theirs[0] for own in ours] for ours, theirs in zip(run.value[1], stock.value[1])]


def clip(seed):
    frames = np.stack([np.asarray(pattern(64, 64, seed + frame)) for frame in range(4)])
    return frames, {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3], "do_sample_frames": False}


def images(*sizes, seed=0):
    return PLACEHOLDER * len(sizes), {"image": [pattern(*size, seed + n) for n, size in enumerate(sizes)]}


@pytest.mark.parametrize("env", [{}, DATA])
def test_qwen3_vl_shares_images_and_videos_where_that_pays(env):
    """By default, the first call of each kind is stock's, and the first that is shared is held against stock's."""
    clips = [(VIDEO * 2, {"video": [clip(seed), clip(seed + 10)]}) for seed in (60, 80)]
    first = [images((192, 192), (192, 192), seed=100), images((64, 64), (64, 64), seed=110), *clips] * (not env)
    requests = [
        images((64, 64), (128, 64), (64, 64)),
        images((64, 64), seed=10),
        images((192, 192), (32, 32), seed=20),
        (VIDEO * 2 + PLACEHOLDER * 2, {**images((64, 96), (96, 64), seed=30)[1], "video": [clip(40), clip(50)]}),
    ]
    _, parts = beside_stock(qwen(2), [*first, *requests], env)
    assert parts[len(first) :] == [[0.5, 0.5], [1, 1], [1, 1], [0.5, 0.5]]


def test_the_tiles_of_one_image_are_shared():
    """The first two requests show the tower's work and hold its tiles against stock's."""
    requests = [("<image>What is this?", {"image": [pattern(224, 224, seed)]}) for seed in range(3)]
    requests[0] = "<image><image>", {"image": [pattern(224, 224, seed) for seed in (3, 4)]}
    _, parts = beside_stock(CASES["own-internvl"].engine_args(), requests, {})
    assert parts[-1] == [3 / 5, 2 / 5]


def _dealt_out_by_the_model(args):
    """As Llama 4 and DeepSeek-V4 can. Blank tiles come first, on which a comparison with stock shows nothing."""
    from types import SimpleNamespace as Bag

    from vllm.model_executor.models.vision import run_dp_sharded_vision_model

    from vlm_tp_patch.encoder.replica import NativeTower
    from vlm_tp_patch.integration.compat.vllm_group import VllmGroup
    from vlm_tp_patch.integration.encoders.native.encoder import NativeEncoder

    with model_level.loaded({**args, "load_format": "dummy"}):
        torch.manual_seed(0)
        tower = torch.nn.Conv2d(3, 8, 2)
        encoder = NativeEncoder(tower, VllmGroup(), {"eyes": NativeTower(tower)}, is_sharded=False)
        for pixels in *[torch.ones(4, 3, 4, 4)] * 3, torch.randn(4, 3, 4, 4):
            item, encode = ("image", {"x": Bag(data=pixels)}), run_dp_sharded_vision_model
            (got,) = encoder.execute([item], lambda _: [encode(pixels, tower)], pixels.device)  # noqa: B023
        return (got - tower(pixels)).abs().max().item()


def test_tiles_that_the_model_deals_out_itself_are_left_to_it():
    assert max(process.call(on_ranks, 2, _dealt_out_by_the_model, qwen(2)).value) < 1e-5


def _spare_bytes(args):
    from vllm.v1.worker.gpu_worker import Worker

    source = inspect.getsource(Worker.determine_available_memory)
    assert f"self.{memory.ACCOUNT} =" in source
    llm = runners.start_engine({**args, "worker_extension_cls": f"{__name__}.Counting"})
    return [llm.collective_rpc("spare", args=(available,))[0] for available in (10**12, 10**5)]


def test_a_worker_spares_a_tenth_of_its_kv_cache_unless_the_longest_request_needs_it():
    assert process.call(_spare_bytes, qwen(2), env=SMALL_CACHE).value == [10**11, 0]


def test_an_encoder_that_needs_the_language_models_embedding_runs_on_every_rank():
    """As Qwen3-VL's does when it prunes a video. Its images are still shared."""
    requests = [(VIDEO * 2, {"video": [clip(0), clip(10)]}), (VIDEO * 2, {"video": [clip(20), clip(30)]})]
    run, parts = beside_stock({**qwen(2), "video_pruning_rate": 0.5}, [*requests, images((64, 64), (64, 64))], DATA)
    assert parts[1:] == [[1, 1], [0.5, 0.5]]
    assert "video runs unsplit, because it calls a collective" in run.log


def test_vllms_option_reaches_a_model_that_stock_ignores_it_for():
    args = {**native("gemma3"), "mm_encoder_tp_mode": "data"}
    run, parts = beside_stock(args, [("<image> or <image>", images((100, 50), (50, 100))[1])], {})
    assert parts == [[0.5, 0.5]]
    assert "TP=2: runs vision_tower" in run.log
    assert [record.split for record in run.records if isinstance(record, CallRecord)] == ["items"] * 2


def test_qwen3_vl_with_three_heads():
    run, parts = beside_stock(qwen(3), [images((128, 64), (64, 128))], {}, stock_tp=1)
    assert parts == [[0.5, 0.5]] and "every rank holds all of visual" in run.log
    with pytest.raises(RunFailed) as failure:
        process.call(on_ranks, 2, _built, {**qwen(3), "tensor_parallel_size": 2}, env=OFF)
    assert "3 is not divisible by 2" in failure.value.log


def _built(args):
    with model_level.loaded({**args, "load_format": "dummy"}) as model:
        return {name: tuple(param.shape) for name, param in model.named_parameters()}, layout.is_changed(model)


@pytest.mark.parametrize(
    ("changes", "env", "reason"),
    [
        ({}, {}, "where that is faster"),
        ({"mm_encoder_tp_mode": "data"}, {"VLM_TP_PATCH_SKIP": "own-towers"}, "implements this model's tower itself"),
    ],
)
def test_a_tower_stays_as_stocks(changes, env, reason):
    run = call("gemma3", on_ranks, 2, _built, engine_args("gemma3", model_impl="vllm", **changes), env=env)
    assert run.value == _stocks_gemma() and reason in run.log


@functools.cache
def _stocks_gemma():
    return call("gemma3", on_ranks, 2, _built, engine_args("gemma3", model_impl="vllm"), env=OFF).value


def test_a_model_with_a_data_mode_of_its_own_keeps_that():
    job = on_ranks, 2, _built, {**qwen(2), "tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"}
    assert process.call(*job).value == process.call(*job, env=OFF).value


def _built_past_the_loader(args):
    """As tensorizer does, which then puts stock's shards in without a look at their shapes."""
    from vllm.model_executor.model_loader import get_model_architecture

    with model_level.loaded({**args, "load_format": "dummy"}):
        config = runners.engine_config({**args, "mm_encoder_tp_mode": "data"})
        with model_level.current(config):
            model = get_model_architecture(config.model_config)[0](vllm_config=config)
    return {name: tuple(param.shape) for name, param in model.named_parameters() if "vision" in name}


def test_vllms_own_layers_do_not_see_an_option_that_stock_would_have_dropped():
    job = on_ranks, 2, _built_past_the_loader, engine_args("gemma3", model_impl="vllm")
    assert call("gemma3", *job).value == call("gemma3", *job, env=OFF).value


def _save_llava(folder):
    from vlm_tp_patch.harness.checkpoints.transformers_models import llava

    llava(folder, 16, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    as_published(folder)


def _towers_weights(args):
    with model_level.loaded(args) as model:
        return {name: param.sum().item() for name, param in model.vision_tower.named_parameters()}


def test_a_towers_projection_that_is_as_long_as_the_padded_decoders_is_not_padded(tmp_path):
    """6 query and 3 KV heads of 64 make three times 256."""
    process.call(_save_llava, tmp_path, env=OFF)
    args = {"model": str(tmp_path), "dtype": "float32", "max_model_len": 512}
    (wanted,) = process.call(on_ranks, 1, _towers_weights, args, env=OFF).value
    assert process.call(on_ranks, 3, _towers_weights, {**args, "tensor_parallel_size": 3}).value == [wanted] * 3


def _encode_as_on_a_gpu(args):
    """Through the class that a GPU worker has, where the stand-in's engine has the CPU's."""
    from types import SimpleNamespace as Bag

    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
    from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems
    from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    with model_level.loaded(args) as model:
        with pytest.raises(layout.LayoutError):
            ShardedStateLoader.save_model(model, str(environment.scratch()))
        pixels = {"pixel_values": torch.rand(3, 3, 56, 56, generator=torch.Generator().manual_seed(0))}
        items = MultiModalKwargsItems.from_hf_inputs(pixels, {"pixel_values": MultiModalFieldConfig.batched("image")})
        cache, seen = EncoderCache(), []
        cache.mm_features["r"] = [
            Bag(data=x, identifier=str(n), modality="image") for n, x in enumerate(items["image"])
        ]
        runner = EncoderRunner(model, 64, 64, cache, torch.float32, torch.device("cpu"))
        model.vision_tower.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
        scheduled = runner.prepare_mm_inputs({"r": [0, 1, 2]})[1]
        shared, whole = runner.execute_mm_encoder(scheduled), runner.execute_mm_encoder(list(scheduled))
        torch.testing.assert_close(shared, whole)
        return seen, [x.untyped_storage().nbytes() == x.nbytes for x in shared]


def test_the_gpu_runners_encoder_shares_items_and_the_shards_are_not_saved():
    job = on_ranks, 2, _encode_as_on_a_gpu, native("llava-3-heads")
    assert call("llava-3-heads", *job, env=DATA).value == [([2, 3], [True] * 3), ([1, 3], [True] * 3)]


@pytest.mark.parametrize("env", [{}, pytest.param(DATA, marks=pytest.mark.slow)])
def test_lora_on_the_language_model_leaves_images_data_parallel(env):
    requests = [images((192, 192), (192, 192)), *(images((64, 64), (64, 64), seed=seed) for seed in (10, 20))]
    _, parts = beside_stock({**qwen(2), "enable_lora": True}, requests, env)
    assert parts[-1] == [0.5, 0.5]
