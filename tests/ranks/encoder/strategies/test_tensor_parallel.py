"""A split layer gives the whole layer's result on calls that its trial did not cover, too."""

import copy

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from towers import compared, ranks, roughen, vit

import vlm_tp_patch
from vlm_tp_patch.encoder.tower import tower_of

X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
IMAGES = {"image_size": 16, "patch_size": 8}


class Nosy(nn.Module):
    """Reaches into a layer that will be split."""

    def __init__(self, reach):
        super().__init__()
        self.block, self.reach = vit(depth=1).blocks[0], reach

    def forward(self, x):
        return self.reach(self.block, x)


class LateBias(timm.layers.Mlp):
    """Holds something for each column that only long inputs use."""

    def __init__(self):
        super().__init__(24, 48)
        self.late = nn.Parameter(torch.randn(48))

    def forward(self, x):
        return self.fc2(self.fc1(x) + (self.late if x.shape[1] > 20 else 0))


def siglip(implementation, **options):
    model = hf.SiglipVisionModel._from_config(
        hf.SiglipVisionConfig(**SMALL, **IMAGES, vision_use_head=False), attn_implementation=implementation
    )
    vars(model.config).update(options)
    return model


def rescaled(model):
    for block in model.blocks:
        block.attn.fused_attn, block.attn.scale = False, 3.0
    return model(X)


def cases():
    """A model, a call, and a part of what the tower says it did not do."""
    tokens, bias = torch.randn(2, 25, 24), torch.randn(1, 3, 5, 5)
    levit = timm.create_model("levit_128s", img_size=32, embed_dim=(16, 32, 32), depth=(1, 1, 1), num_heads=(2, 2, 2))
    beit = hf.BeitModel(hf.BeitConfig(**SMALL, **IMAGES, use_relative_position_bias=True))
    yolos = hf.YolosModel(hf.YolosConfig(**SMALL, image_size=[16, 16], patch_size=8, attn_implementation="eager"))
    mgp = hf.MgpstrModel(hf.MgpstrConfig(**SMALL, image_size=[16, 16], patch_size=8))
    video = hf.VideoMAEModel(hf.VideoMAEConfig(**SMALL, **IMAGES, num_frames=2))
    projections = "shards only its projections, because"
    return {
        "BEiT's position bias": (beit, lambda m: m(X), ""),
        "LeViT": (levit, lambda m: m(X.repeat(1, 1, 2, 2)), ""),
        "a mask for each head": (vit(), lambda m: m(X, attn_mask=bias), ""),
        "a mask for each head, without a batch axis": (vit(), lambda m: m(X, attn_mask=bias[0]), projections),
        "attentions by argument": (siglip("eager"), lambda m: m(X, output_attentions=True), projections),
        "attentions by config": (siglip("eager", _output_attentions=True), lambda m: m(X), projections),
        "attentions that a hook takes from a part": (yolos, lambda m: m(X, output_attentions=True), projections),
        "attentions that are always returned": (mgp, lambda m: m(X, output_attentions=True), projections),
        "a part that refuses the tower's arguments": (video, lambda m: m(X[None]), ""),
        "an attribute that changes": (vit(), rescaled, projections),
        "dropout among the columns": (vit(proj_drop_rate=0.3), lambda m: m.train()(X), projections),
        "a parent that reads the head count": (Nosy(lambda b, x: b(x) * b.attn.num_heads), lambda m: m(tokens), ""),
        "a parent that calls a projection": (Nosy(lambda b, x: b.attn.qkv(b(x))), lambda m: m(tokens), ""),
        "a tower that is one layer": (timm.layers.Mlp(24, 48), lambda m: m(tokens), ""),
    }


def run_cases():
    torch.manual_seed(0)
    return {
        name: compared(call, vlm_tp_patch.parallelize(copy.deepcopy(roughen(model)), mode="weights"), model)
        for name, (model, call, _) in cases().items()
    }


@pytest.fixture(scope="module")
def outcomes():
    return ranks(2, run_cases)


@pytest.mark.parametrize(("name", "said"), [(name, case[-1]) for name, case in cases().items()])
def test_the_result_is_the_same_and_the_work_divided(name, said, outcomes):
    for own in (each[name] for each in outcomes):
        assert own.difference is None and (own.share < 1 or name == "LeViT")  # whose layers stay whole
        assert said in own.fallbacks if said else not own.fallbacks


def with_a_late_bias():
    vlm_tp_patch.register_plan("LateBias")
    torch.manual_seed(0)
    whole, tokens = LateBias().eval(), torch.randn(1, 25, 24)
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights")
    return compared(lambda m: m(tokens), model, whole).difference, tower_of(model).plan.describe()


def test_a_layer_stays_whole_if_it_holds_something_that_its_trial_did_not_reach():
    for difference, plan in ranks(2, with_a_late_bias):
        assert difference is None and "validation did not reach its late" in plan
