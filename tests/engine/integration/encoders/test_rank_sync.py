"""vLLM's model classes on two ranks, when one of them fails, differs, recovers or works alone."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import inject
from qwen import save_qwen3_vl
from support import OFF, call, engine_args
from sweep.compare import difference
from towers import vit

import vlm_tp_patch
from vlm_tp_patch.distributed import group
from vlm_tp_patch.encoder.batch import ItemBatch
from vlm_tp_patch.encoder.fused import patch_embed
from vlm_tp_patch.encoder.options import Options
from vlm_tp_patch.encoder.strategies.baseline import StockReplicated
from vlm_tp_patch.encoder.strategies.data_parallel.items import ItemDataParallel
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.encoder.tower_plan import plan_towers
from vlm_tp_patch.harness import RunFailed, model_level
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.compat.vllm_group import VllmGroup
from vlm_tp_patch.telemetry import events, records

TIMM, BACKEND = "deepseek-vl2", "llava-onevision"
UNSPLIT = {"VLM_TP_PATCH_SKIP": "minicpm-v"}  # stock can't build MiniCPM-V 2.0
WEIGHTS = {"VLM_TP_PATCH_MODE": "weights"}


def on_two(case, function, *args, env=None, **changes):
    return call(case, on_ranks, 2, function, engine_args(case, **changes), *args, env=env, timeout=90).value


def tiles(count, side=384):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))


def _layout(args):
    with model_level.loaded(args) as model:
        layers = [(name, type(m).__name__, "forward" in vars(m)) for name, m in model.named_modules()]
        return layers, {name: x.shape for name, x in (*model.named_parameters(), *model.named_buffers())}


def _layout_when_a_split_fails(args, nth_tower):
    stock, towers = patch_embed.plan, []

    def plan(model):
        towers.append(model)
        if dist.get_rank() == 1 and len(towers) == nth_tower:
            raise MemoryError("no room")
        return stock(model)

    patch_embed.plan = plan
    return _layout(args), len(towers)


@pytest.mark.parametrize(("case", "nth_tower"), [(TIMM, 1), ("openvla", 2), (BACKEND, 2)])  # the last: its projector
def test_after_a_failed_split_the_model_is_stocks(case, nth_tower):
    stock = on_two(case, _layout, env=OFF)
    assert on_two(case, _layout_when_a_split_fails, nth_tower, env=WEIGHTS) == [(own, nth_tower) for own in stock]


def _batch_invariant_on_rank_1(args):
    os.environ["VLLM_BATCH_INVARIANT"] = str(dist.get_rank())
    with model_level.loaded(args) as model:
        return tower_of(model.vision), next(r.reason for r in vlm_tp_patch.status() if r.name == TIMM)


def test_one_ranks_variable_makes_all_step_aside():
    for split, reason in on_two(TIMM, _batch_invariant_on_rank_1):
        assert split is None and "on rank 1, VLLM_BATCH_INVARIANT" in reason


def _rank_1_does_not_come(args, fault):
    import timm

    VllmGroup.barrier.__defaults__ = (timedelta(seconds=60 if fault == "raises" else 8),)
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        timm.create_model = lambda *_, **__: 1 / 0 if fault == "raises" else store.wait(["gave up"]) or 1 / 0
    try:
        _layout(args)
    except Exception as error:
        store.set("gave up", "")
        return str(error)


@pytest.mark.parametrize(("fault", "words"), [("raises", "ZeroDivisionError"), ("stalls", "did not join rank 0")])
def test_start_up_does_not_wait_for_a_rank_that_raised_or_stalls(fault, words):
    message, _ = on_two(TIMM, _rank_1_does_not_come, fault)
    assert "rank 1" in message and words in message


def _after_recovery(args):
    from vllm.distributed import get_tp_group
    from vllm.v1.worker.sentinel.gpu_worker_sentinel import _reinit_cpu_group

    with model_level.loaded(args) as model:
        before, ranks = model.vision.forward_features(tiles(4)), get_tp_group()
        group.FAILURE_TIMEOUT = timedelta(seconds=0.2)
        assert dist.get_rank() or not group.all_are_failing(ranks.cpu_group)  # the fault: a wait that timed out
        dist.barrier()
        _reinit_cpu_group(ranks, dist.distributed_c10d._get_default_store(), "recovery", ranks.rank_in_group, 2)
        published = []
        events.readers["test"] = published.append
        error = difference(model.vision.forward_features(tiles(4)), before)
        return error, [own.local_items for own in published if isinstance(own, records.CallRecord)]


def test_images_are_shared_after_recovery_has_replaced_the_cpu_group():
    assert on_two(TIMM, _after_recovery) == [(None, [2])] * 2


def _fail_on_all_then_on_rank_1(args, option):
    from vllm.engine.arg_utils import EngineArgs

    def with_option(self, *arguments, stock=EngineArgs.create_engine_config):
        config = stock(self, *arguments)
        vars(config.parallel_config).update(option)  # afterwards, since the options need GPUs or a launcher
        return config

    EngineArgs.create_engine_config, group.FAILURE_TIMEOUT = with_option, timedelta(seconds=2)
    with model_level.loaded(args) as model:
        with pytest.raises(RuntimeError):
            model.vision.forward_features(tiles(1)[:, :2])
        if dist.get_rank() == 0:
            return "went on"
        model.vision.patch_embed.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.vision.forward_features(tiles(1))
        return "raised"


@pytest.mark.parametrize(
    "option", [{"enable_fault_tolerance": True}, {"distributed_executor_backend": "external_launcher"}]
)
def test_a_worker_that_is_not_ours_to_end_only_raises(option):
    assert on_two(TIMM, _fail_on_all_then_on_rank_1, option, env=WEIGHTS) == ["went on", "raised"]


def test_any_other_worker_that_fails_alone_is_ended():
    with pytest.raises(RunFailed) as failure:
        on_two(TIMM, _fail_on_all_then_on_rank_1, {}, env=WEIGHTS)
    assert failure.value.log.count("ending it to free its peers") == 1 and not failure.value.hung


def _three_slices_and_then_one(args):
    """No profiling run comes first, so the last of four ranks is idle in the tower's first call."""
    slices, published = list(tiles(3, 56)), []
    events.readers["test"] = published.append
    with model_level.loaded(args) as model:
        features = [model.get_vision_hidden_states({"pixel_values": own}) for own in (slices, slices[:1])]
        dist.barrier()  # where the language model's all-reduce would be
    return features, [own.local_items for own in published if isinstance(own, records.CallRecord)][:1]


def test_a_rank_that_was_idle_in_the_first_call_stays_in_step():
    job = _three_slices_and_then_one, engine_args("minicpm-v", skip_mm_profiling=True)
    [(wanted, _)] = call("minicpm-v", on_ranks, 1, *job, env=UNSPLIT).value
    found = call("minicpm-v", on_ranks, 4, *job, env={"VLM_TP_PATCH_MODE": "data"}, timeout=60).value
    assert [(difference(features, wanted), items) for features, items in found] == [(None, [1])] * 3 + [(None, [0])]


def _slices_with_an_error(args):
    inject("encoder/strategies/data_parallel/items.py:ItemDataParallel._run.<locals>.encode_local", rank=1)
    return _three_slices_and_then_one(args)[0]


def test_slices_that_one_rank_fails_to_share_are_encoded_by_all():
    args = engine_args("minicpm-v")
    [(wanted, _)] = call("minicpm-v", on_ranks, 1, _three_slices_and_then_one, args, env=UNSPLIT).value
    finished = call("minicpm-v", on_ranks, 2, _slices_with_an_error, args, timeout=60)
    assert [difference(features, wanted) for features in finished.value] == [None] * 2
    assert finished.log.count("patch minicpm-v is failed, so") == 2


def _by_contract(args):
    """Host code around two towers, of which rank 0 gets two items and rank 1 one."""
    from vllm.distributed import get_tp_group, get_world_group

    def hiding_the_error(x):
        try:
            return get_tp_group().all_reduce(x)
        except Exception:
            return x

    def split(mode):
        model = vit()
        plan_towers({"tower": model}, VllmGroup(), Options("test", mode)).apply()
        return model

    with model_level.loaded(args):
        second, sharded, pixels, found = split("data"), split("weights"), tiles(9, 16).unflatten(0, (3, 3)), {}
        steps = {
            "a second tower": second,
            "a second tower in weights mode": sharded,
            "all_reduce": get_tp_group().all_reduce,
            "reduce_scatter": lambda x: get_tp_group().reduce_scatter(x, 2),
            "broadcast": get_tp_group().broadcast,
            "broadcast_object": lambda x: get_tp_group().broadcast_object(1) * x,
            "barrier": lambda x: get_world_group().barrier() or x,
            "the process group": lambda x: dist.all_reduce(x, group=get_tp_group().device_group) or x,
            "a hidden error": hiding_the_error,
            "random numbers": lambda x: x + torch.rand(()),
        }
        for name, step in steps.items():
            tower, published = tower_of(split("data")), []
            events.readers["test"] = published.append
            state, cpu = tower.executor.state, torch.device("cpu")
            batch = ItemBatch(
                "test", [1] * 3, lambda items, f=step: [f(pixels[i].clone()) for i in items], cpu, lambda: None
            )
            shared = tower.executor.execute(batch, [ItemDataParallel(state, tower.model), StockReplicated(state)])
            reasons = [record.reason for record in published if isinstance(record, records.Fallback)]
            found[name] = reasons if shared is None else difference(shared, [vit()(x) for x in pixels])
        return found


@pytest.mark.vllm("0.9.2", "newest")
def test_code_that_runs_on_a_share_neither_shares_again_nor_waits_in_a_collective():
    for found in on_two(TIMM, _by_contract):
        assert found.pop("a second tower") is None and found.pop("random numbers") == ["it draws random numbers"]
        assert found == dict.fromkeys(found, ["it calls a collective, which needs every rank"])


def _embed_qwen3_vl(args):
    grid = torch.tensor([[1, 4, 4], [1, 4, 4], [1, 2, 6], [1, 6, 4]])
    patches, calls = grid.prod(-1), []
    pixels = torch.randn(int(patches.sum()), 1536, generator=torch.Generator().manual_seed(0))

    def embed(model, count):
        sizes = {"num_image_patches": patches[:count], "num_image_tokens": patches[:count] // 4}
        own = pixels[: patches[:count].sum()]
        return model.embed_multimodal(pixel_values=own, image_grid_thw=grid[:count], **sizes)

    with model_level.loaded(args) as model:
        events.readers["calls"] = calls.append
        outputs = [embed(model, count) for count in (2, 4)]
        states = model.model.visual(pixels, grid_thw=grid, output_hidden_states=True)
    return outputs, dict(states), [(own.method, own.split) for own in calls if isinstance(own, records.CallRecord)]


def test_qwen3_vl_on_the_backend(tmp_path):
    """The first call is shared by the tower's trial, and the second by vLLM's contract."""
    save_qwen3_vl(tmp_path)
    args = {"model": str(tmp_path), "model_impl": "transformers", "dtype": "float32", "max_model_len": 256}
    [stock] = call(BACKEND, on_ranks, 1, _embed_qwen3_vl, args, env=OFF).value
    for *outputs, calls in call(BACKEND, on_ranks, 2, _embed_qwen3_vl, args).value:
        assert difference(outputs, list(stock[:2])) is None
        assert calls == [("forward", "items"), ("encoder", "items"), ("forward", "items")]
