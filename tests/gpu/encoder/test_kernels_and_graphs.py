"""Kernels, CUDA graphs and memory. CI has no GPU, so run `pytest tests/gpu` on a machine that has one."""

import copy
import os

import pytest
import timm
import torch
import transformers
from divisible import patches, qwen2_5
from fixed_rates import with_link
from towers import captured, compared, error, half_precision_ratio, photographs, ranks, replay_every_size, roughen, vit

import vlm_tp_patch
from vlm_tp_patch.encoder.fused import ops
from vlm_tp_patch.encoder.options import Options
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.encoder.tower_plan import plan_towers
from vlm_tp_patch.harness import process
from vlm_tp_patch.harness.bench import timing
from vlm_tp_patch.harness.bench.projection import ProjectedGroup
from vlm_tp_patch.harness.bench.run import DEEPSEEK_TOWER
from vlm_tp_patch.harness.bench.subject import Load, Subject

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    replay_every_size(monkeypatch.setattr)
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        yield


def deepseek_tower():
    torch.manual_seed(0)
    with torch.device("cuda"):
        return roughen(timm.create_model(DEEPSEEK_TOWER, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True))


@pytest.mark.parametrize("width", [24, 1152, 3200])
@pytest.mark.parametrize("options", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
def test_add_norm_kernel_equals_pytorch(width, options, dtype, tolerance):
    from vlm_tp_patch.encoder.fused.triton_ops import add_norm_triton

    norm = roughen(torch.nn.LayerNorm(width, elementwise_affine=options)).to("cuda", dtype)
    x, y = torch.randn(2, 3, 37, width, device="cuda", dtype=dtype)
    vectors = torch.randn(2, width, device="cuda", dtype=dtype) if options else (None, None)
    got = add_norm_triton(x, y, norm, *vectors)
    want = ops.add_norm_plain(x.double(), y.double(), norm.double(), *(v if v is None else v.double() for v in vectors))
    assert error(got, want) < tolerance
    assert error(ops.normalize(x, norm.to(dtype)), norm.double()(x.double())) < tolerance


@pytest.mark.parametrize("form", ["tanh", "none"])
def test_linear_activation_equals_pytorch(form):
    linear, x = torch.nn.Linear(64, 136).to("cuda", torch.float16), torch.randn(2, 9, 64, device="cuda").half()
    got = ops.linear_activation(x, linear, torch.nn.GELU(form))
    assert error(got, torch.nn.GELU(form)(linear.double()(x.double()))) < 5e-4


def test_gelu_kernel_is_the_erf_form():
    from vlm_tp_patch.encoder.fused.triton_ops import gelu_triton

    x = torch.linspace(-12, 12, 100_001, device="cuda")
    assert (gelu_triton(x.clone()) - torch.nn.functional.gelu(x.double())).abs().max() < 1e-6  # tanh's is 5e-4 off


@pytest.mark.parametrize("width", [64, 72, 80])
@pytest.mark.parametrize("halves", [1, 2])
def test_rotation_kernel_equals_pytorch(width, halves):
    qkv, (cos, sin) = torch.randn(37, 3, 5, width, device="cuda"), torch.randn(2, 37, width // halves, device="cuda")
    want = qkv.clone()
    ops.rotate_in_place(qkv, cos, sin)
    ops.rotate_plain(want, cos, sin)
    assert error(qkv, want) < 1e-6


def kernels_run_by(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


def test_cudnns_attention_is_on_for_our_calls_alone():
    whole, x = vit(head_dim=64).to("cuda", torch.bfloat16), torch.randn(2, 3, 128, 128, device="cuda").bfloat16()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
        assert error(model(x), whole(x)) < 3e-2 and not torch.backends.cuda.cudnn_sdp_enabled()
        assert ("cudnn_generated" in kernels_run_by(lambda: model(x))) == (torch.cuda.get_device_capability()[0] == 9)
        assert "cudnn_generated" not in kernels_run_by(lambda: whole(x))


def test_graphs_give_fresh_outputs_and_leave_other_shapes_to_eager():
    whole = vit().cuda()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    inputs = [
        torch.randn(n, 3, side, side, device="cuda")
        for n, side in [(2, 32), (2, 32), (1, 32), (10, 32), (11, 32), (2, 48)]
    ]
    outputs = [model.forward_features(x) for x in inputs]
    assert sorted(tower_of(model).local.graphs.sizes) == list(range(1, 11))
    assert error(outputs, [whole.forward_features(x) for x in inputs]) < 1e-5


def test_graphs_follow_new_weights():
    whole, x = vit().cuda(), torch.randn(2, 3, 32, 32, device="cuda")
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    model(x)
    for both in (whole, model):
        both.blocks[0].mlp.fc2.bias.add_(torch.linspace(0, 1, 24, device="cuda"))
    assert error(model(x), whole(x)) < 1e-5 and captured(model)
    for both in (whole, model):
        both.blocks[1].mlp.fc1.weight = torch.nn.Parameter(both.blocks[1].mlp.fc1.weight * 2)
    assert error(model(x), whole(x)) < 1e-5


def test_graphs_are_captured_again_when_the_weights_move():
    whole, x = vit().cuda(), torch.randn(2, 3, 32, 32, device="cuda")
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    model(x)
    before = captured(model)
    model.cpu()
    squatters = [torch.full_like(param, 9) for param in whole.parameters()]  # they take the freed memory
    assert error(model.cuda()(x), whole(x)) < 1e-5 and squatters and captured(model) and captured(model) is not before


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "global_pool", "avg"),
        lambda model: setattr(model.blocks[0].mlp.act, "approximate", "tanh"),
        lambda model: setattr(model.norm, "forward", torch.tanh),
        lambda model: setattr(model.blocks[1].mlp.fc1, "forward", lambda x: x.repeat(1, 1, 3)[..., :52]),
    ],
    ids=["an attribute", "an inner attribute", "a forward", "a forward that the fused product skips"],
)
def test_graphs_follow_a_change_to_the_model(change):
    whole, x = vit().cuda(), torch.randn(2, 3, 32, 32, device="cuda")
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    before = model(x)
    change(whole), change(model)
    assert error([model(x), model(x)], [whole(x)] * 2) < 1e-5 < error(before, whole(x)) and captured(model)


def test_in_half_precision_a_wrapper_on_fc1_is_called():
    whole, x, calls = vit().cuda().half(), torch.randn(12, 3, 32, 32, device="cuda").half(), []
    whole.blocks[0].mlp.act = torch.nn.GELU("tanh").eval()  # the form that cuBLAS applies itself
    model = vlm_tp_patch.parallelize(whole)
    model(x)
    fc1 = model.blocks[0].mlp.fc1
    fc1.forward = lambda x: calls.append(len(x)) or type(fc1).forward(fc1, x)
    model(x)
    assert calls == [12]


def test_dropped_graphs_give_their_memory_back():
    model, x = vlm_tp_patch.parallelize(deepseek_tower().half()), torch.randn(1, 3, 384, 384, device="cuda").half()
    torch.cuda.empty_cache()
    reserved = [torch.cuda.memory_reserved()]
    for model.step in range(2):  # the second call drops the graphs
        model.forward_features(x)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] - reserved[0] < 0.5 * (reserved[1] - reserved[0]) and not captured(model)


def test_a_first_call_that_cannot_be_captured_says_so_and_a_later_one_is():
    whole, x = vit().cuda(), torch.randn(2, 3, 32, 32, device="cuda")
    model, mask = vlm_tp_patch.parallelize(copy.deepcopy(whole)), torch.zeros(17, 17, device="cuda")
    first = compared(lambda m: m(x, attn_mask=mask), model, whole)
    assert "runs without CUDA graphs, because it takes tensors" in first.fallbacks and not captured(model)
    assert error(model(x), whole(x)) < 1e-5 and captured(model)


def _pool_megabytes(setting):
    replay_every_size()
    torch._C._accelerator_setAllocatorSettings(setting)
    model = vlm_tp_patch.parallelize(deepseek_tower().bfloat16())
    model.forward_features(torch.randn(1, 3, 384, 384, device="cuda", dtype=torch.bfloat16))
    pool = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == tuple(captured(model).pool)]
    return sum(s["total_size"] for s in pool) / 1e6, torch.cuda.memory_stats()["max_split_size"]


def test_vllms_limit_on_splitting_blocks_does_not_grow_the_pool():
    runs = [process.call(_pool_megabytes, setting, on_gpu=True) for setting in ("", "max_split_size_mb:21")]
    (plain, _), (limited, limit) = (run.value for run in runs)
    print(plain, limited)
    assert limited <= 1.05 * plain and limit == 21 * 2**20


def test_graphs_keep_the_cached_tensors_and_workspace_that_they_read():
    cache, whole, x = {}, vit().cuda(), torch.randn(2, 3, 32, 32, device="cuda")

    class Cached(torch.nn.Module):
        def forward(self, x):
            return x + cache.setdefault("shift", torch.linspace(0, 3, 24, device="cuda"))

    whole.norm_pre = Cached().eval()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    wanted = whole(x)
    model(x)
    cache.clear()
    torch._C._cuda_clearCublasWorkspaces()
    squatters = [torch.full((size,), 9.0, device="cuda") for size in (24,) * 200 + (2**23,) * 4]
    assert error(model(x), wanted) < 1e-5 and captured(model)
    assert all(bool((squatter == 9).all()) for squatter in squatters)


def test_a_tower_that_reads_values_back_is_not_captured():
    class Branching(torch.nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * (2 if x.mean() > 0 else 3)

    whole = Branching(3, 4, 3).cuda().eval()
    model, x = vlm_tp_patch.parallelize(copy.deepcopy(whole)), torch.rand(2, 3, 8, 8, device="cuda")
    assert error([model(x), model(-x)], [whole(x), whole(-x)]) < 1e-6
    assert not captured(model)


def test_graph_memory_counts_as_allocated():
    model = vlm_tp_patch.parallelize(deepseek_tower().bfloat16())
    model.forward_features(torch.randn(1, 3, 384, 384, device="cuda", dtype=torch.bfloat16))
    pool = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == tuple(captured(model).pool)]
    assert sum(s["allocated_size"] for s in pool) >= 0.98 * sum(s["total_size"] for s in pool) > 0


def test_transformers_tower_in_graphs():
    config = transformers.SiglipVisionConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )
    whole = roughen(transformers.SiglipVisionModel(config)).cuda()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    inputs = [torch.randn(n, 3, 224, 224, device="cuda") for n in (2, 2, 1, 12)]
    got, want = ([m(x, output_hidden_states=True) for x in inputs] for m in (model, whole))
    assert error(got, want) < 1e-5
    assert captured(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tiles", [2, 12])
def test_real_size_tower_in_half_precision(dtype, tiles):
    x = torch.randn(
        tiles, 3, 384, 384, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
    ).cuda()
    assert half_precision_ratio(deepseek_tower(), vlm_tp_patch.parallelize, x, dtype) <= 1.5


def two_ranks_share_the_gpu():
    torch.backends.cudnn.allow_tf32 = False
    whole, results = deepseek_tower(), {}
    for mode in ("data", "weights"):
        x = torch.randn(3, 3, 384, 384, device="cuda")
        model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode=mode)
        with torch.no_grad():
            exact = error(
                [model.forward_features(x), model.forward_features(-x)],
                [whole.forward_features(s * x) for s in (1, -1)],
            )
        ratio = half_precision_ratio(whole, lambda m: vlm_tp_patch.parallelize(m, mode=mode), x, torch.bfloat16)  # noqa: B023
        results[mode] = exact, ratio, bool(captured(model))
    return results


def test_two_ranks_over_gloo_agree_with_one():
    for results in ranks(2, two_ranks_share_the_gpu, on_gpu=True):
        print(results)
        for exact, ratio, graphed in results.values():
            assert exact <= 1e-5 and ratio <= 1.5 and graphed


def test_real_weights_in_half_precision():
    """REAL_TOWER names a folder with facebook/dinov2-small, for machines that can't download it."""
    whole = (
        transformers.AutoModel.from_pretrained(os.environ.get("REAL_TOWER", "facebook/dinov2-small"))
        .float()
        .cuda()
        .eval()
    )
    ported = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True).cuda().eval()
    ported.patch_embed.proj.load_state_dict(whole.embeddings.patch_embeddings.projection.state_dict())
    ported.cls_token.copy_(whole.embeddings.cls_token), ported.pos_embed.copy_(whole.embeddings.position_embeddings)
    for block, layer in zip(ported.blocks, whole.encoder.layer):
        *qkv, proj = [m for m in layer.attention.modules() if isinstance(m, torch.nn.Linear)]
        qkv = sorted(
            qkv, key=lambda m: "qkv".index(next(n for n, o in layer.named_modules() if o is m).rpartition(".")[2][0])
        )
        block.attn.qkv.load_state_dict({key: torch.cat([getattr(m, key) for m in qkv]) for key in ("weight", "bias")})
        for ours, theirs in [
            (block.attn.proj, proj),
            (block.mlp, layer.mlp),
            (block.norm1, layer.norm1),
            (block.norm2, layer.norm2),
        ]:
            ours.load_state_dict(theirs.state_dict())
        block.ls1.gamma.copy_(layer.layer_scale1.lambda1), block.ls2.gamma.copy_(layer.layer_scale2.lambda1)
    ported.norm.load_state_dict(whole.layernorm.state_dict())
    x = photographs(518).cuda()
    assert error(ported.forward_features(x), whole(x).last_hidden_state) < 1e-3
    for dtype in (torch.bfloat16, torch.float16):
        ratio = half_precision_ratio(ported, vlm_tp_patch.parallelize, x, dtype)
        print(dtype, ratio)
        assert ratio <= 1.5


def test_peak_memory_stays_near_stock_and_grows_linearly():
    subject = Subject(DEEPSEEK_TOWER, "bfloat16", "cuda")
    (stock,) = timing.measure(subject, 4, "stock", [Load(40)])
    few, many = timing.measure(subject, 4, "auto", [Load(40), Load(400)])
    assert few["peak_mb"] - stock["peak_mb"] <= 600
    assert many["peak_mb"] - many["weights_mb"] <= 10 * (few["peak_mb"] - few["weights_mb"])


def peaks(size):
    """Above the weights, in MB, for an engine's first call and for others of as many tokens, on one of `size` ranks."""
    model, found = qwen2_5(hidden_size=512, intermediate_size=2048, num_heads=8).to("cuda", torch.bfloat16), []
    ranks = ProjectedGroup(size)
    (tower,) = plan_towers({"": model}, ranks, Options("test")).apply()
    ranks.follow(tower)
    for grids in [(1, 128, 128)], [(1, 128, 128)], [(1, 64, 128)] * 2, [(1, 32, 32)] * 15, [(16, 32, 32)], None:
        if grids is None:
            tower.strategies, grids = tower.strategies[-1:], [(1, 128, 128)]  # as after a fallback
        pixels, table = (x.cuda() for x in patches(*grids))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(pixels.bfloat16(), table)
        found.append((torch.cuda.max_memory_allocated() - before) / 1e6)
    return found


def test_a_divided_items_memory_falls_and_no_call_peaks_above_the_first():
    on_two, on_eight = (process.call(with_link, "free", peaks, n, on_gpu=True).value for n in (2, 8))
    for first, *later in on_two, on_eight:
        assert max(later) <= first, (first, later)
    assert on_eight[1] < on_two[1] < 0.8 * on_two[-1], (on_two, on_eight)
