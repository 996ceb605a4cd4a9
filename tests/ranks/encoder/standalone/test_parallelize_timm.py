"""`parallelize()` on timm models, in real processes over gloo."""

import copy
import functools
import random

import pytest
import timm
import torch
import torch.distributed as dist
from timm import layers
from torch.utils._python_dispatch import TorchDispatchMode
from towers import error, half_precision_ratio, photographs, ranks, real_vit, roughen, thorough, vit

import vlm_tp_patch
from vlm_tp_patch.encoder.strategies.tensor_parallel.linear import ShardLoader
from vlm_tp_patch.encoder.tower import tower_of

EVERY_TIMM = pytest.mark.old_timm


class Doubled(layers.Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)).softmax(-1))


class Renamed(layers.Mlp):
    def forward(self, x):
        return self.fc2(self.fc1(x).relu() ** 2)


def variants():
    """Name -> the model, and the reason for leaving a layer whole, if any."""

    def inner_norm(**options):
        return layers.Mlp(**{**options, "norm_layer": torch.nn.LayerNorm})

    def unbiased(**options):
        return layers.Mlp(**{**options, "bias": False})

    return {
        "plain": (vit(), None),
        "no biases": (vit(qkv_bias=False, mlp_layer=unbiased), None),
        "q/k norms": (vit(qk_norm=True), None),
        "layer scale": (vit(init_values=0.5), None),
        "one head": (vit(heads=1), None),
        "GluMlp": (vit(mlp_layer=layers.GluMlp), None),
        "SwiGLUPacked": (vit(mlp_layer=layers.SwiGLUPacked), None),
        "SwiGLU": (vit(mlp_layer=layers.SwiGLU), None),
        "norm in the MLP": (vit(mlp_layer=inner_norm), "normalises across the sharded width"),
        "subclass": (vit(mlp_layer=Doubled), "Doubled has a forward of its own"),
    }


def split_each_variant():
    results = {}
    for name, (whole, reason) in variants().items():
        x, model = torch.randn(3, 3, 32, 48), vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights")
        tower = tower_of(model)
        results[name] = error(model(x), whole(x)), len(tower.plan.sharded_layers), reason, tower.plan.describe()
    return results, vlm_tp_patch.status()[-1].reason


@EVERY_TIMM
@pytest.mark.parametrize("size", [2, *thorough(5)])
def test_weights_mode_is_exact_or_says_what_it_left_whole(size):
    for results, status in ranks(size, split_each_variant):
        for name, (difference, split, reason, line) in results.items():
            assert difference <= 1e-5, name
            assert split == (2 if reason else 4), line
            assert line in status
            assert not reason or (reason in line and "blocks.0.mlp" in line)


def other_architectures(mode):
    torch.manual_seed(0)
    small = {"num_classes": 5}
    models = [
        timm.create_model("eva02_tiny_patch14_224", depth=2, **small),
        timm.create_model("beit_base_patch16_224", depth=1, embed_dim=48, num_heads=3, **small),
        timm.create_model("swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(3, 3), embed_dim=24, **small),
        timm.create_model("convnext_atto", depths=(1, 1, 1, 1), **small),
        timm.create_model("resnet10t", **small),
        vit(img_size=224, patch_size=32, global_pool="map", class_token=False),
    ]
    errors = []
    for whole in map(roughen, models):
        x, model = torch.randn(3, 3, 224, 224), vlm_tp_patch.parallelize(copy.deepcopy(whole), mode=mode)
        errors.append(error([model(x), model.forward_features(x)], [whole(x), whole.forward_features(x)]))
    return errors


@EVERY_TIMM
@pytest.mark.parametrize("mode", ["data", "weights"])
def test_other_timm_architectures(mode):
    assert max(map(max, ranks(2, other_architectures, mode))) <= 1e-5


def shard_sizes():
    whole = vit(heads=16, head_dim=72, hidden=4304, depth=1)
    block = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights").blocks[0]
    share = sum(p.numel() for p in block.parameters()) / sum(p.numel() for p in whole.blocks[0].parameters())
    return share, block.mlp.fc1.out_features


@pytest.mark.parametrize("size", [2, *thorough(4), pytest.param(8, marks=pytest.mark.slow)])
def test_a_rank_holds_its_share_of_a_real_size_block_in_aligned_shards(size):
    for share, width in ranks(size, shard_sizes):
        assert 1 / size <= share <= 1.1 / size and width % 64 == 0


def tiles_seen():
    whole, seen, results = vit(), [], []
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="data")
    model.patch_embed.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for count in (0, 1, 5):
        seen.clear()
        x = torch.randn(5, 3, 32, 32)
        got, mine = [model.forward_features(x[:count])], sum(seen)
        got += model.get_intermediate_layers(x[:count], n=2)
        want = [whole.forward_features(x), *whole.get_intermediate_layers(x, n=2)]
        results.append((mine, error(got, [features[:count] for features in want])))
    return results


def test_data_mode_with_0_1_and_5_tiles_on_4_ranks():
    none, one, five = zip(*ranks(4, tiles_seen))
    assert max(difference for _, difference in none + one + five) <= 1e-5
    assert sorted(mine for mine, _ in five) == [1, 1, 1, 2]


def random_towers(seed):
    draw, results = random.Random(seed), []
    for _ in range(12):
        shape = {"heads": draw.randint(1, 7), "head_dim": draw.choice([4, 6, 18]), "hidden": draw.randint(3, 150)}
        whole = vit(**shape, qkv_bias=draw.random() < 0.5, qk_norm=draw.random() < 0.5)
        mode, dtype = draw.choice(["data", "weights"]), draw.choice([torch.float32, torch.bfloat16, torch.float16])
        x = torch.randn(draw.randint(1, 9), 3, 64, 8 * draw.randint(4, 9))
        split = functools.partial(vlm_tp_patch.parallelize, mode=mode)
        if dtype == torch.float32:
            score = error(split(copy.deepcopy(whole)).forward_features(x), whole.forward_features(x)) / 1e-5
        else:
            score = half_precision_ratio(whole, split, x, dtype) / 1.5
        results.append((score, shape, mode, dtype, x.shape))
    return results


@pytest.mark.parametrize("size", [1, 2, *thorough(3, 4), pytest.param(6, marks=pytest.mark.slow)])
def test_split_equals_unsplit_for_seeded_random_shapes(size):
    assert [r for results in ranks(size, random_towers, size) for r in results if not r[0] <= 1] == []


def top_five(mode):
    model = real_vit()
    with torch.no_grad():
        logits = (vlm_tp_patch.parallelize(model, mode=mode) if mode else model)(photographs(224)[:2])
    return logits.topk(5).indices.tolist(), logits


@pytest.mark.slow
@pytest.mark.thorough
def test_real_weights_give_the_same_top_five_on_1_2_and_5_ranks():
    ((wanted, logits),) = ranks(1, top_five, None)
    assert wanted[0][0] in range(281, 286) and wanted[1][0] in (967, 968)  # ImageNet's cats; espresso or cup
    for size, mode in [(1, "auto"), (2, "data"), (2, "weights"), (5, "data"), (5, "weights")]:
        for classes, own in ranks(size, top_five, mode):
            assert classes == wanted and error(own, logits) <= 1e-5


def with_a_plan():
    vlm_tp_patch.register_plan("Renamed")
    vlm_tp_patch.register_plan("Doubled")
    found = []
    for whole in (vit(mlp_layer=Renamed), vit(mlp_layer=Doubled)):
        x, model = torch.randn(2, 3, 32, 32), vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights")
        found.append((len(tower_of(model).plan.sharded_layers), error(model(x), whole(x)) <= 1e-5))
    return found


def test_a_registered_layer_is_split_only_if_that_is_exact():
    assert ranks(2, with_a_plan) == [[(4, True), (2, True)]] * 2


def in_a_subgroup():
    group, whole = dist.new_group([1, 2]), vit()
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="not a member"):
            vlm_tp_patch.parallelize(whole, group)
        return 0.0
    x = torch.randn(3, 3, 32, 32)
    return error(vlm_tp_patch.parallelize(copy.deepcopy(whole), group, "weights")(x), whole(x))


def test_a_subgroup():
    assert max(ranks(3, in_a_subgroup)) <= 1e-5


def message_of(fault):
    model, odd = vit(), dist.get_rank() == 1
    try:
        if fault == "weights" and odd:
            model.head.weight.data += 1
        vlm_tp_patch.parallelize(model, mode="weights" if fault == "mode" and odd else "data")
        if odd:
            model.norm.register_forward_hook(lambda *_: 1 / 0)
        model(torch.randn(2, 3, 32, 32))
    except Exception as raised:
        return str(raised)


@pytest.mark.parametrize(
    ("fault", "words"), [("weights", "differ in head.weight"), ("mode", "rank 1 has weights"), ("raise", "by zero")]
)
def test_a_fault_on_one_rank_is_raised_on_all(fault, words):
    assert all(words in message for message in ranks(2, message_of, fault, timeout=60))


def test_a_shard_loads_with_one_copy():
    """vLLM 0.19's reload takes a layer for whole once as many elements are copied as it has."""
    copied = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.copy_.default:
                copied.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    param, whole = torch.empty(3 * 8, 4), torch.randn(3 * 12, 4)
    with Counter():
        ShardLoader("qkv", (36, 4), 0, 8, 8, 3)(param, whole)
    assert copied == [param.numel()] and torch.equal(param[8:12], whole[20:24]) and not param[12:16].any()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="auto, data, weights"):
        vlm_tp_patch.parallelize(vit(), mode="rows")
    with pytest.raises(TypeError, match="not str"):
        vlm_tp_patch.parallelize("vit_base")
    with pytest.raises(ValueError, match="already split"):
        vlm_tp_patch.parallelize(vlm_tp_patch.parallelize(vit()))


def auto_modes():
    from vlm_tp_patch.encoder import tower_plan

    large = vit()
    large.ballast = torch.nn.Parameter(torch.zeros(1).expand(tower_plan.device_memory(torch.device("cpu")) // 20))
    return tuple(tower_of(vlm_tp_patch.parallelize(model)).plan.mode for model in (vit(), large))


def test_auto_splits_the_weights_only_of_a_tower_that_is_large_for_its_device():
    assert ranks(2, auto_modes) == [("data", "weights")] * 2
