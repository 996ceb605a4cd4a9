"""The CUDA graphs of native encoders on two ranks, with vLLM's own manager. Only CUDA's replay is a stand-in."""

import contextlib
import gc
import math
import weakref
from types import SimpleNamespace

import cpu_graphs
import pytest
import torch
import torch.distributed as dist
from architectures.run import always_run_data_parallel
from encoders import Encoder
from faults import inject
from native_models import native, qwen2_5
from safetensors.torch import load_file
from towers import error

import vlm_tp_patch
from vlm_tp_patch.encoder.cuda_graph.pause import paused
from vlm_tp_patch.harness import model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.encoders.fast_kernels import fast_kernels_of
from vlm_tp_patch.integration.encoders.graphs.whole_encoder import WholeEncoderGraphs
from vlm_tp_patch.integration.worker import memory
from vlm_tp_patch.telemetry import events, records

BLOCKS = 4  # of the tiny Qwen2.5-VL


def small_qwen(**changes):
    limits = {"limit_mm_per_prompt": {"image": 4, "video": 1}, "mm_processor_kwargs": {"max_pixels": 336 * 336}}
    return {**qwen2_5(), "max_model_len": 256, **limits, **changes}


class Started(Encoder):
    """After the profiling run and the capture."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.fallbacks = []
        events.readers["fallbacks"] = self.note
        self.runner.execute_mm_encoder(2 * self.images + self.videos)
        with torch.inference_mode():
            self.taken = [reservation.take(2**30) for reservation in memory.reservations_of(model)]

    def note(self, record):
        if isinstance(record, records.Fallback):
            self.fallbacks.append(record.describe())

    def replays(self, items):
        """Return how many graphs this rank replays for `items`, whose features have to be those of eager code."""
        before = cpu_graphs.CpuGraph.replays
        got, self.splits = self.step(items)
        count = cpu_graphs.CpuGraph.replays - before
        with paused():
            assert error(got, self.step(items)[0]) < 1e-5
        return count


@contextlib.contextmanager
def started(args, unwritten=0.0):
    cpu_graphs.install()
    with model_level.loaded(args) as model:
        cpu_graphs.use_a_varlen_kernel(unwritten)
        yield Started(model, args)


def two_ranks(function, *args, env=None):
    return process.call(_always_data_parallel, function, *args, env=env, timeout=240).value


def _always_data_parallel(function, *args):
    always_run_data_parallel()
    return on_ranks(2, function, *args)


def _through_hooks_and_changes(args, unwritten):
    with started(args, unwritten) as encoder:
        one, blocks, calls = encoder.images[:1], encoder.model.visual.blocks, []
        found = {"one": encoder.replays(one), "video": encoder.replays(encoder.videos[:1])}
        found["three"] = encoder.replays(encoder.images[:3]), encoder.splits
        found["at start-up"] = list(encoder.fallbacks)
        hook = blocks[1].mlp.register_forward_hook(lambda *_: calls.append(1)) if dist.get_rank() else None
        encoder.step(one)
        found["hooked"] = len(calls), encoder.replays(one)
        if hook:
            hook.remove()
        found["unhooked"] = [encoder.replays(one) for _ in range(2)][-1]
        weight = blocks[2].mlp.down_proj.weight
        weight.mul_(2)
        found["written"] = encoder.replays(one)
        if dist.get_rank():
            weight.data = -weight.data
        found["replaced"] = [encoder.replays(one) for _ in range(2)][-1]
        return found, encoder.fallbacks[len(found["at start-up"]) :]


@pytest.mark.parametrize(
    ("unwritten", "graphs"),
    [pytest.param(0.0, 1, id="vLLM's"), pytest.param(math.nan, BLOCKS, id="ours, after NaNs", marks=pytest.mark.slow)],
)
def test_graphs_replay_on_shard_and_replica_until_one_ranks_encoder_changes(unwritten, graphs):
    for rank, (found, fallbacks) in enumerate(two_ranks(_through_hooks_and_changes, small_qwen(), unwritten)):
        refusals = found.pop("at start-up")
        assert len(refusals) == (0 if graphs == 1 else 2) and all("other features" in text for text in refusals)
        replayed = dict.fromkeys(["one", "video", "unhooked", "written"], graphs)
        assert found == {**replayed, "three": (graphs, ["items"]), "hooked": (rank, 0), "replaced": 0}
        assert len(fallbacks) == 2 and "has hooks" in fallbacks[0] and "has changed" in fallbacks[1]


def _doubled(method):
    return lambda *args: tuple(2 * x for x in method(*args))


CHANGES = {
    "a method": lambda model: setattr(model, "_process_image_input", _doubled(model._process_image_input)),
    "a class's": lambda model: setattr(type(model), "_process_image_input", _doubled(type(model)._process_image_input)),
    "a layer without weights": lambda model: setattr(model.visual.input_norm, "forward", lambda x, dtype: x.to(dtype)),
}


def _after_a_change(args, change):
    with started(args) as encoder:
        one = encoder.images[:1]
        before = encoder.replays(one)
        CHANGES[change](encoder.model)
        return before, [encoder.replays(one) for _ in range(2)][-1]


@pytest.mark.parametrize("change", [*CHANGES][:1] + [pytest.param(c, marks=pytest.mark.slow) for c in [*CHANGES][1:]])
def test_a_change_to_code_that_vllms_graph_skips_ends_it(change):
    assert process.call(on_ranks, 1, _after_a_change, small_qwen(), change).value == [(1, 0)]


def _after_a_reload(args):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    def with_one_kernel(_, layer):  # as on a GPU; the CPU's is made anew for each load
        layer.cpu_linear = torch.nn.functional.linear

    UnquantizedLinearMethod.process_weights_after_loading = with_one_kernel
    with started(args) as encoder:
        one, config = encoder.images[:1], runners.engine_config(args)
        before, _ = encoder.step(one)
        weights = [(name, 2 * x) for name, x in load_file(f"{args['model']}/model.safetensors").items()]
        with set_current_vllm_config(config):
            reload_weights(config, encoder.model, weights, None, True)
        return [encoder.replays(one) for _ in range(2)], error(encoder.step(one)[0], before) > 0.1, encoder.fallbacks


def test_graphs_replay_with_the_new_weights_after_a_reload():
    assert process.call(on_ranks, 1, _after_a_reload, small_qwen()).value == [([1, 1], True, [])]


def _at_shutdown(args, unwritten):
    from vllm.v1.worker.gpu_worker import Worker

    with started(args, unwritten) as encoder:
        graphs = weakref.WeakSet(x for x in gc.get_objects() if type(x) is cpu_graphs.CpuGraph)
        before = len(graphs)
        gc.disable()
        with pytest.raises(AttributeError):  # in vLLM's part, which needs a GPU
            Worker.shutdown(SimpleNamespace(model_runner=SimpleNamespace(model=encoder.model)))
        return before > 0, len(graphs)


@pytest.mark.parametrize("unwritten", [0.0, pytest.param(math.nan, marks=pytest.mark.slow)])
def test_a_workers_shutdown_frees_the_graphs_of_a_model_that_outlives_it(unwritten):
    """NCCL would wait for them for ever."""
    assert process.call(on_ranks, 1, _at_shutdown, small_qwen(), unwritten).value == [(True, 0)]


def _as_a_plugin_would(args):
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration as Stock

    class Plugin(Stock):
        def _process_image_input(self, image_input):
            return super()._process_image_input(image_input)

    cpu_graphs.install()
    with model_level.loaded(args) as model:
        model.__class__ = Plugin
        cpu_graphs.use_a_varlen_kernel()
        encoder = Started(model, args)
        return encoder.replays(encoder.images[:1]), encoder.fallbacks


@pytest.mark.slow
def test_a_plugins_encoder_gets_our_graphs():
    [(replays, [fallback])] = process.call(on_ranks, 1, _as_a_plugin_would, small_qwen(), timeout=240).value
    assert replays == BLOCKS and "would skip Plugin._process_image_input" in fallback


def _with_an_idle_rank(args, unwritten):
    with started(args, unwritten) as encoder:
        return [encoder.replays(encoder.images[:count]) for count in (1, 3)]


@pytest.mark.parametrize(("unwritten", "graphs"), [(0.0, 1), pytest.param(math.nan, BLOCKS, marks=pytest.mark.slow)])
def test_with_vllms_data_flag_each_rank_replays_its_share(unwritten, graphs):
    args = small_qwen(mm_encoder_tp_mode="data")
    assert two_ranks(_with_an_idle_rank, args, unwritten) == [[graphs, graphs], [0, graphs]]


@pytest.mark.slow
def test_in_data_mode_the_full_tower_replays_alone_and_in_step():
    found = two_ranks(_with_an_idle_rank, small_qwen(), 0.0, env={"VLM_TP_PATCH_MODE": "data"})
    assert found == [[1, 1], [1, 1]]


def _stacked(args):
    with started(args) as encoder:
        graphs, count = fast_kernels_of(encoder.model).graphs, encoder.replays(encoder.images[:3])
        return len(graphs.whole.sizes), count / len(graphs.blocks[0].blocks), encoder.splits, encoder.fallbacks


@pytest.mark.slow
def test_a_tower_whose_tiles_can_be_data_parallel_has_vllms_graph_for_one_and_ours_for_more():
    args = {**native("gemma3"), "limit_mm_per_prompt": {"image": 4}, "mm_device_do_normalize": False}
    assert two_ranks(_stacked, args) == [(1, 1, ["items"], [])] * 2


def _after_an_error_that_names_the_device(args):
    def fail(*_):
        raise RuntimeError(f"found two devices, cuda:{dist.get_rank()} and cpu")

    WholeEncoderGraphs.capture = fail
    with started(args) as encoder:
        return encoder.replays(encoder.images[:1])


def test_the_same_error_on_each_ranks_device_is_recovered_from():
    assert two_ranks(_after_an_error_that_names_the_device, small_qwen()) == [BLOCKS] * 2


def _after_an_error(args, place, rank):
    inject(place, rank=rank)
    with started(args) as encoder:
        counts = [encoder.replays(encoder.images[:count]) for count in (1, 1, 3)]
        return counts, encoder.fallbacks, [status.name for status in vlm_tp_patch.status() if status.state == "failed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "rank", "graphs"),
    [
        ("integration/encoders/graphs/whole_encoder.py:make_manager", 1, BLOCKS),
        ("integration/encoders/graphs/whole_encoder.py:WholeEncoderGraphs.capture", None, BLOCKS),
        ("integration/compat/sample.py:Processor.image", 0, BLOCKS),
        ("encoder/cuda_graph/tuning.py:_time", None, 0),
        ("encoder/cuda_graph/staleness.py:StalenessCheck.has_changed", None, 0),
    ],
)
def test_an_error_in_the_graphs_code_leaves_the_encoder_served(place, rank, graphs):
    for counts, fallbacks, failed in two_ranks(_after_an_error, small_qwen(), place, rank):
        assert counts[1:] == [graphs] * 2 and ("Injected" in str(fallbacks) or failed)
