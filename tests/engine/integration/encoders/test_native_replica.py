"""The replica of a native tower: it is never stale, and using it disturbs neither other threads nor the compiler."""

import gc
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from architectures import run
from encoders import Encoder
from native_models import qwen, qwen2_5
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from vlm_tp_patch.encoder import executor
from vlm_tp_patch.encoder.replica import Replica
from vlm_tp_patch.encoder.strategies.data_parallel import on_replica
from vlm_tp_patch.encoder.unshard import FullWeights
from vlm_tp_patch.harness import model_level, process
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.encoders.native.encoder import native_encoder_of, replica_of
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.telemetry.records import DATA_PARALLEL, STOCK


def _warmed_up(story, args):
    with model_level.loaded(args) as model, torch.inference_mode():
        encoder = Encoder(model, args)
        encoder.profile()
        return story(encoder)


def _always_data_parallel(size, *job):
    run.always_run_data_parallel()
    return on_ranks(size, *job)


def play(story, size=2, **changes):
    return process.call(_always_data_parallel, size, _warmed_up, story, {**qwen(size), **changes}, timeout=120)


def checked_step(encoder, items=None):
    """Return a step's splits, after comparing its features with those of vLLM's sharded tower as it is now."""
    items = items or encoder.images
    features, splits = encoder.step(items)
    torch.testing.assert_close(features, encoder.runner.execute_mm_encoder(list(items)), rtol=1e-4, atol=1e-4)
    return splits


def _write_to_a_shard_of_an_idle_rank(tower):
    if dist.get_rank() == 3:
        tower.blocks[0].mlp.linear_fc2.weight.data.mul_(-30)


def _reorder_rows(tower):
    weight = tower.merger.linear_fc1.weight
    weight.data.copy_(weight.flip(0))


def _point_data_elsewhere(tower):
    weight = tower.merger.linear_fc2.weight
    weight.data = 2 * weight.data


def _replace_a_replicated_parameter(tower):
    tower.merger.norm.weight = torch.nn.Parameter(-tower.merger.norm.weight)


def _change_an_attribute(tower):
    tower.merger.norm.eps = 10.0


def _wrap_a_forward_in_a_closure(tower):
    mlp = tower.blocks[1].mlp
    forward = mlp.forward
    mlp.forward = lambda x: 2 * forward(x)


def _add_a_hook_that_knows_its_module(tower):
    scales = {tower.blocks[0].mlp: 3}
    tower.blocks[0].mlp.register_forward_hook(lambda module, _, output: output * scales.get(module, 1))


def _replace_the_parameter_dict(tower):
    layer = tower.merger.linear_fc2
    layer._parameters = {**layer._parameters, "weight": torch.nn.Parameter(-layer.weight)}


def _replace_a_layer(tower):
    tower.merger.act_fn = torch.nn.Tanh()


WRITES = [
    *(_write_to_a_shard_of_an_idle_rank, _reorder_rows, _point_data_elsewhere),
    *(_replace_a_replicated_parameter, _change_an_attribute, _wrap_a_forward_in_a_closure),
    *(_add_a_hook_that_knows_its_module, _replace_the_parameter_dict, _replace_a_layer),
]


def _writes_by_unknown_paths(encoder):
    """Two images leave two of the four ranks idle."""
    gathers, two = [], encoder.images[:1] * 2
    Edits().after(FullWeights, "gather", lambda _: gathers.append(1))
    found = [(checked_step(encoder, two) + checked_step(encoder, two), len(gathers))]
    for write in WRITES:
        before, _ = encoder.step(two)
        write(encoder.model.visual)
        found.append((checked_step(encoder, two), len(gathers)))
        assert not torch.allclose(encoder.step(two)[0][0], before[0], atol=1e-3), write
    return found, bool(replica_of(encoder.model).weights.tensors)


def test_the_weights_are_gathered_once_and_again_after_any_write():
    finished = play(_writes_by_unknown_paths, size=4)
    steps = [
        ([DATA_PARALLEL] * 2, 1),
        *(([DATA_PARALLEL], gathers) for gathers in (2, 3, 4, 5, 5, 5, 6, 7)),
        ([STOCK], 7),
    ]
    assert [found for found, _ in finished.value] == [steps] * 4
    assert "has other layers than when it was built" in finished.log


def _dummy_weights_and_then_real_ones(encoder):
    """The replica is wrong by a bias, which at first is drowned out, then shows, and at last is zero."""
    tower = encoder.model.visual
    bias = tower.merger.norm.bias

    def hook(layer, _, output):
        return (output[0] + bias.abs().sum(), output[1]) if layer.tp_size == 1 else None

    bias.zero_()
    tower.merger.linear_fc2.register_forward_hook(hook)
    splits = checked_step(encoder)
    encoder.model.load_weights(load_file(Path(encoder.args["model"]) / "model.safetensors").items())
    bias.fill_(1)
    splits += checked_step(encoder) + checked_step(encoder)
    is_held = bool(replica_of(encoder.model).weights.tensors)
    bias.zero_()
    splits += checked_step(encoder)
    bias.fill_(1)
    return splits + checked_step(encoder), is_held, _checksums_until_accepted(encoder, bias)


def _checksums_until_accepted(encoder, bias):
    """Return the checksums in a long run of refused calls, and the next call's splits after the weights are right."""
    checks = []
    Edits().after(Replica, "start_staleness_check", checks.append)
    for _ in range(on_replica.RECHECK_EVERY):
        encoder.step(encoder.images)
    bias.zero_()
    return len(checks), checked_step(encoder)


def test_no_verdict_outlives_its_weights_and_a_refused_replica_is_freed():
    finished = play(
        _dummy_weights_and_then_real_ones, load_format="dummy", limit_mm_per_prompt={"image": 4, "video": 0}
    )
    assert (
        finished.value
        == [([DATA_PARALLEL, STOCK, STOCK, DATA_PARALLEL, STOCK], False, (on_replica.FIRST_RECHECKS, [DATA_PARALLEL]))]
        * 2
    )


def _out_of_memory_once(encoder):
    failures = [torch.OutOfMemoryError("no room")] * dist.get_rank()

    def hook(layer, *_):
        if layer.tp_size == 1 and failures:
            raise failures.pop()

    encoder.model.visual.merger.linear_fc2.register_forward_hook(hook)
    splits = checked_step(encoder)
    is_held = bool(replica_of(encoder.model).weights.tensors)
    return splits + [split for _ in range(executor.FIRST_PAUSE + 1) for split in checked_step(encoder)], is_held


def test_running_out_of_memory_frees_the_replica_and_only_pauses_data_parallelism():
    finished = play(_out_of_memory_once)
    assert finished.value == [([STOCK] * (1 + executor.FIRST_PAUSE) + [DATA_PARALLEL], False)] * 2
    assert "OutOfMemoryError: no room" in finished.log and "is failed" not in finished.log


def _sleep_and_wake_with_other_weights(encoder):
    from vllm.v1.worker.gpu_worker import Worker

    from vlm_tp_patch.integration.worker import memory

    splits, worker = checked_step(encoder), SimpleNamespace(get_model=lambda: encoder.model)
    memory.reserve(torch.nn.Module(), memory.reservations_of(encoder.model)[0])  # now that the GPU worker is imported
    storages = [StorageWeakRef(x.untyped_storage()) for x in replica_of(encoder.model).weights.tensors.values()]
    gc.freeze()  # as vLLM does after start-up, so that no reference cycle is ever collected
    with pytest.raises(AttributeError):  # in vLLM's part, which needs a GPU
        Worker.sleep(worker, level=2)
    is_held = not (storages and all(storage.expired() for storage in storages))
    _reorder_rows(encoder.model.visual)
    return splits + checked_step(encoder), is_held


def test_sleep_frees_the_replica():
    assert play(_sleep_and_wake_with_other_weights).value == [([DATA_PARALLEL] * 2, False)] * 2


def _all_reduce_on_another_thread(encoder):
    """As the expert load balancer does, while the replica runs."""
    from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce

    seen = set()

    def all_reduce():
        seen.add(
            ("other", get_tensor_model_parallel_world_size(), int(tensor_model_parallel_all_reduce(torch.ones(1))))
        )

    def hook(layer, *_):
        if layer.tp_size == 1:
            seen.add(("own", get_tensor_model_parallel_world_size()))
            thread = threading.Thread(target=all_reduce)
            thread.start()
            thread.join()

    encoder.model.visual.merger.linear_fc2.register_forward_hook(hook)
    return checked_step(encoder), seen


def test_another_thread_keeps_its_process_groups():
    assert play(_all_reduce_on_another_thread).value == [([DATA_PARALLEL], {("own", 1), ("other", 2, 2)})] * 2


def _compiled(encoder):
    """vLLM compiles its language model in one graph, through the getter and the attributes that we have hooked."""
    from vllm.distributed import parallel_state

    from vlm_tp_patch.integration.compat.collectives import single_rank_group

    def scaled(x):
        group = parallel_state.get_tp_group()
        return x * group.world_size * (group.device_communicator is not None)

    checked_step(encoder)
    graphs, results = [], []
    for context in torch.no_grad(), single_rank_group():
        torch.compiler.reset()
        with context:
            compiled = torch.compile(scaled, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
            results.append(int(compiled(torch.ones(1))))
    return results, len(graphs)


def test_dynamo_traces_the_hooked_groups():
    job = _always_data_parallel, 2, _warmed_up, _compiled, qwen(2)
    assert process.call(*job, env={"TORCHDYNAMO_DISABLE": "0"}, timeout=120).value == [([2, 1], 2)] * 2


def _flops_per_pair(encoder):
    return native_encoder_of(encoder.model).executor.state.cost_models["image"].profile.flops_per_pair


def test_the_cost_model_counts_attention_only_in_the_blocks_without_windows():
    """Two of the four blocks, of width 160. The merger's all-reduce is taken for half a block's."""
    every_block = 4 * 4 * 160 + 2 * 256
    assert process.call(on_ranks, 2, _warmed_up, _flops_per_pair, qwen2_5()).value == [every_block // 2] * 2
