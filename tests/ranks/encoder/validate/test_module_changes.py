"""A model that is changed after its trials still gives the unsplit model's result."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist
from divisible import noise
from torch import nn
from towers import compared, ranks, vit

import vlm_tp_patch


class Mixing(nn.Module):
    """Looks at the other tokens, and at the other items."""

    def forward(self, x):
        return x + 0.1 * x.roll(1, 0).roll(1, 1)


class MixingBlock(timm.models.vision_transformer.Block):
    def forward(self, x):
        return Mixing()(super().forward(x))


def train_only(kind):
    return lambda model: [module.train() for module in model.modules() if isinstance(module, kind)]


def zero_the_last_rows(module, inputs, output):
    output[2:] = 0


CHANGES = {
    "a part of a block": lambda m: setattr(m.blocks[1], "ls1", Mixing()),
    "a part of a layer": lambda m: setattr(m.blocks[1].mlp, "act", nn.Softmax(-1)),
    "an empty container": lambda m: m.patch_drop.append(Mixing()),
    "a class": lambda m: setattr(m.blocks[0], "__class__", MixingBlock),
    "dropout in training mode": train_only(nn.Dropout),
    "a hook that draws": lambda m: m.norm.register_forward_hook(lambda _, __, x: x + torch.randn_like(x)),
    "a hook that writes by index": lambda m: m.norm.register_forward_hook(zero_the_last_rows),
}


def change_each(mode, count, in_a_copy):
    found, x = {}, noise(count, 3, 32, 32)
    for name, change in CHANGES.items():
        whole = vit(proj_drop_rate=0.3)
        whole.patch_drop = nn.Sequential().eval()
        model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode=mode)
        model(x)
        model = copy.deepcopy(model) if in_a_copy else model
        change(whole), change(model)
        found[name] = compared(lambda m: (m(x), torch.rand(1)), model, whole).difference
    return found


@pytest.mark.parametrize(
    "mode, count, in_a_copy", [("auto", 1, False), ("data", 4, False), ("auto", 3, True), ("weights", 2, False)]
)
def test_the_result_follows_the_change(mode, count, in_a_copy):
    assert ranks(2, change_each, mode, count, in_a_copy, link="free") == [dict.fromkeys(CHANGES)] * 2


def with_a_hook_that_calls_a_collective(mode):
    """Two items leave the third rank idle."""
    whole, x, sums = vit(), noise(2, 3, 32, 32), []
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode=mode)
    model(x)

    def count_ranks(*_):
        dist.all_reduce(count := torch.ones(()))
        sums.append(int(count))

    model.norm.register_forward_hook(count_ranks)
    outcome = compared(lambda m: m(x), model, whole)
    return outcome.difference, sums, "calls a collective" in outcome.fallbacks


def test_a_hook_may_call_a_collective_though_a_rank_would_be_idle():
    assert ranks(3, with_a_hook_that_calls_a_collective, "data", timeout=60) == [(None, [3, 3], True)] * 3


def train_on_one_rank():
    model, x = vlm_tp_patch.parallelize(vit()), noise(1, 3, 32, 32)
    model(x)
    with pytest.raises(ValueError) as raised:
        model.train(dist.get_rank() == 0)(x)
    return str(raised.value)


def test_training_mode_on_one_rank_is_named_on_all():
    assert all("training mode" in message for message in ranks(2, train_on_one_rank, link="free", timeout=30))
