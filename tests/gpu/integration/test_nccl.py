"""Two ranks over real NCCL, in `parallelize()` and in the engine. One GPU is enough, for results though not for speed.

NCCL refuses two ranks on one device of one host. Given a host id each, it takes them for two machines and talks over
loopback.
"""

import contextlib
import copy
import functools
import os
import random
import socket
from datetime import timedelta

import pytest
import timm
import torch
import torch.distributed as dist
from divisible import patches, qwen2_5, qwen3
from qwen import PLACEHOLDER, save_qwen3_vl
from support import OFF, engine_args
from towers import captured, error, half_precision_ratio, ranks, replay_every_size, roughen, vit

import vlm_tp_patch
from vlm_tp_patch.distributed.group import TorchGroup
from vlm_tp_patch.encoder.cuda_graph.cudnn import HOPPER
from vlm_tp_patch.encoder.options import Options
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.encoder.tower_plan import plan_towers
from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, runners
from vlm_tp_patch.harness.bench.run import DEEPSEEK_TOWER
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.integration.compat.flash_attn import packed_attention
from vlm_tp_patch.telemetry import events, records

pytestmark = pytest.mark.gpu
FEW_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]}  # "NONE" would rule out ours
LOOPBACK = {"NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def over_nccl(size, function, *args, env=None):
    return ranks(size, function, *args, env={**LOOPBACK, **(env or {})}, on_gpu=True, link="free")


def nccl_only(**options):
    """A group without a CPU backend, and this rank's GPU, which is not made the current one."""
    os.environ["NCCL_HOSTID"] = f"host{dist.get_rank()}"
    replay_every_size()
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    return dist.new_group(backend="nccl", **options), torch.device("cuda", dist.get_rank() % torch.cuda.device_count())


def recorded():
    published = []
    events.readers["test"] = published.append
    return published


def calls_in(published):
    return [(call.split, call.items, call.local_items) for call in published if isinstance(call, records.CallRecord)]


@torch.no_grad()
def _real_size_tower(mode):
    (group, device), published = nccl_only(), recorded()
    with device:
        whole = roughen(timm.create_model(DEEPSEEK_TOWER, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True))
        inputs = [torch.randn(count, 3, 384, 384) for count in (3, 1, 3)]
    split = functools.partial(vlm_tp_patch.parallelize, group=group, mode=mode)
    model = split(copy.deepcopy(whole))
    exact = error([model.forward_features(x) for x in inputs], [whole.forward_features(x) for x in inputs])
    calls = calls_in(published)
    torch.set_float32_matmul_precision("high")  # as many programs do; the trial must not take rounding for a fault
    ratio = half_precision_ratio(whole, split, inputs[0], torch.bfloat16)
    fallbacks = [record for record in published if isinstance(record, records.Fallback)]
    graphed = captured(model) and (mode != "auto" or captured(model, "sequence_parallel_graphs"))
    return exact, ratio, bool(graphed), fallbacks, calls


@pytest.mark.parametrize("mode", ["auto", "data", "weights"])
def test_parallelize_with_graphs(mode):
    for rank, (exact, ratio, graphed, fallbacks, calls) in enumerate(over_nccl(2, _real_size_tower, mode)):
        assert exact <= 1e-5 and ratio <= 1.5 and graphed and not fallbacks
        three, one = {
            "auto": [("mixed", 3, 2), ("tokens", 1, 1)],
            "data": [("items", 3, 2 - rank), ("none", 1, 1)],
            "weights": [("weights", 0, 0)] * 2,
        }[mode]
        assert calls == [three, one, three]


@torch.no_grad()
def _packed_towers():
    """For each call, its error in bfloat16 over stock's, and then how often vLLM's kernel ran."""
    (group, device), ratios, launches = nccl_only(), [], []

    def kernel(*args):
        launches.append(1)
        return packed_attention(*args)

    for build in qwen3, qwen2_5:
        stock = build(hidden_size=256, num_heads=4).to(device, torch.bfloat16)
        model, exact = copy.deepcopy(stock), copy.deepcopy(stock).float()
        with torch.cuda.device(device):
            plan_towers({"": model}, TorchGroup(group), Options("test", kernel=kernel)).apply()
        for grids in [(1, 46, 38)], [(3, 14, 18)], [(1, 4, 6), (1, 42, 26), (1, 6, 6)]:
            pixels, table = (x.to(device) for x in patches(*grids))
            want = exact(pixels.bfloat16().float(), table)
            ratios.append(error(model(pixels.bfloat16(), table), want) / error(stock(pixels.bfloat16(), table), want))
    return ratios, len(launches), torch.cuda.get_device_capability(device)[0]


def test_packed_patches_are_divided_with_vllms_kernel():
    for ratios, launches, generation in over_nccl(2, _packed_towers):
        assert max(ratios) <= 1.5 and (launches > 40 or generation != HOPPER), (ratios, launches)


def message_of(call):
    try:
        call()
    except Exception as raised:
        return f"{type(raised).__name__}: {raised}"


def _faults(mode):
    group, device = nccl_only(timeout=timedelta(seconds=20))
    model, x = vlm_tp_patch.parallelize(vit().to(device), group, mode), torch.randn(3, 3, 32, 32, device=device)
    model(x)
    unequal = message_of(lambda: model(x + dist.get_rank()))
    assert unequal.startswith("ValueError: ranks 0 and 1 were given different inputs")
    if dist.get_rank():
        model.blocks[1].norm1.register_forward_hook(lambda *_: 1 / 0)
    failure = message_of(lambda: model(x).cpu())
    print(failure, flush=True)
    return failure


@pytest.mark.parametrize("mode", ["auto", "data"])
def test_a_rank_that_fails_is_heard_on_both(mode):
    assert all("by zero" in message for message in over_nccl(2, _faults, mode))


def test_a_rank_that_fails_in_weights_mode_holds_its_peer_until_the_groups_time_limit_at_most():
    with pytest.raises(RunFailed) as failure:
        over_nccl(2, _faults, "weights")
    assert not failure.value.hung and "by zero" in failure.value.log and "timeout" in failure.value.log


def start_engine(args, port, **changes):
    """As this rank of vLLM's, uncompiled, and small enough to share the GPU."""
    replay_every_size()
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", NCCL_HOSTID=f"host{rank}")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    options = {"distributed_executor_backend": "external_launcher", "seed": 0, "disable_custom_all_reduce": True}
    options.update(gpu_memory_utilization=0.03, kv_cache_memory_bytes=2**27, tensor_parallel_size=size, dtype="float16")
    options.update(compilation_config={"mode": 0, **FEW_GRAPHS})
    return runners.start_engine({**args, **options, **changes})


def _engine(args, prompts, port):
    """Answers, what each call did, whether graphs were captured, and the error when rank 1's tower then fails."""
    rank, llm = dist.get_rank(), start_engine(args, port)
    published = recorded()
    answers = [answer for prompt in prompts for answer in runners.ask(llm, [prompt])]  # or the images spread evenly
    [towers] = llm.apply_model(lambda model: list(filter(tower_of, model.modules())))
    calls, graphed, failure = calls_in(published), bool(towers and captured(towers[0])), None
    if towers and tower_of(towers[0]).plan.mode == "data":
        for module in towers[0].children() if rank else ():
            module.register_forward_hook(lambda *_: 1 / 0)
        others = [Prompt(prompts[-1].text, [pattern(60, 45, seed) for seed in (7, 8)])]
        failure = message_of(lambda: runners.ask(llm, others))
    return answers, calls, graphed, failure


def free_port():
    """Not one that the system hands out: it might do so again while the engine starts."""
    while True:
        port = random.SystemRandom().randrange(10000, 16000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def in_the_engine(size, args, prompts, env):
    return over_nccl(size, _engine, args, prompts, free_port(), env=env)


def check_engine(args, prompts, mode, env, has_graphs):
    [(wanted, *_)] = in_the_engine(1, args, prompts, {**env, **OFF})
    for answers, calls, graphed, failure in in_the_engine(2, args, prompts, {**env, "VLM_TP_PATCH_MODE": mode}):
        compare_logprobs(wanted, answers, tolerance=0.05, near_tie=0.05)
        assert graphed == has_graphs
        if mode == "auto":
            assert {"tokens", "mixed"} & {split for split, *_ in calls} and "by zero" in failure
        elif mode == "data":
            assert any(own < items for _, items, own in calls) and "by zero" in failure
        else:
            assert {split for split, *_ in calls} == {"weights"}


@pytest.mark.parametrize("mode", ["auto", "data", "weights"])
@pytest.mark.parametrize("name", ["deepseek-vl2", "llava-3-heads"])
def test_the_engine_with_graphs(name, mode):
    check_engine(engine_args(name), CASES[name].prompts(), mode, CASES[name].env, has_graphs=True)


@pytest.mark.parametrize("mode", ["auto", "data"])
def test_qwen3_vl_on_the_backend(tmp_path, mode):
    save_qwen3_vl(tmp_path)
    args = {"model": str(tmp_path), "model_impl": "transformers", "max_model_len": 512, "max_num_seqs": 4}
    images = [pattern(*size, seed) for seed, size in enumerate([(128, 128), (128, 128), (64, 192), (160, 96)])]
    prompts = [Prompt(f"Compare {PLACEHOLDER} with {PLACEHOLDER}.", pair) for pair in (images[:2], images[2:])]
    prompts.insert(1, Prompt(f"{PLACEHOLDER}What is this?", [pattern(192, 160, 5)]))
    check_engine({**args, "limit_mm_per_prompt": {"image": 2, "video": 0}}, prompts, mode, {}, has_graphs=False)
