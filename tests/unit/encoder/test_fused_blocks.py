"""Fused blocks and the stem are installed where their trials pass, and step aside for whatever came later."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from sweep.compare import difference
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from towers import vit

import vlm_tp_patch
from vlm_tp_patch.encoder.tower import tower_of

X = torch.randn(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def operators(model, whole):
    """Those that a repeated call runs, after checking its result."""
    with torch.no_grad():
        assert difference(model(X), whole(X)) is None
        with Operators() as mode:
            model(X)
    return mode.seen


def test_blocks_are_fused_and_the_stem_is_products():
    whole = vit()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    slow = {"convolution", "_upsample_bicubic2d_aa"}
    assert slow <= set(operators(whole, whole)) and slow.isdisjoint(operators(model, whole))
    assert operators(model, whole).count("addmm_") == tower_of(model).plan.fused_blocks == 2


class Adapted(nn.Module):
    """As LoRA libraries wrap a layer."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias, self.training = base, base.weight, base.bias, False

    def forward(self, x):
        return self.base(x) + 1


def doubled(forward):
    return functools.wraps(forward)(lambda *args: 2 * forward(*args))


LATER = {
    "fc1's forward": lambda block: setattr(block.mlp.fc1, "forward", doubled(block.mlp.fc1.forward)),
    "fc2's forward": lambda block: setattr(block.mlp.fc2, "forward", doubled(block.mlp.fc2.forward)),
    "the MLP's forward": lambda block: setattr(block.mlp, "forward", doubled(block.mlp.forward)),
    "a norm's forward": lambda block: setattr(block.norm2, "forward", doubled(block.norm2.forward)),
    "an adapter": lambda block: setattr(block.mlp, "fc1", Adapted(block.mlp.fc1)),
    "a new layer for an empty one": lambda block: setattr(block.mlp, "norm", nn.Tanh().eval()),
    "an attribute": lambda block: setattr(block.mlp.act, "approximate", "tanh"),
    "a hook": lambda block: block.mlp.fc2.register_forward_hook(lambda _, __, out: out * 3),
}


@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_a_block_that_changed_after_its_trial_runs_as_stock(change):
    whole = vit()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    change(whole.blocks[0]), change(model.blocks[0])
    assert operators(model, whole).count("addmm_") == 1


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("kind", [nn.Linear, type(vit().norm), nn.GELU, nn.Conv2d])
def test_a_wrapper_on_a_class_is_never_dropped(kind, early, monkeypatch):
    """Even one that changes nothing in a trial, as a wrapper for GPU kernels would not."""
    whole, calls, stock = vit(), [], kind.forward
    model = None if early else vlm_tp_patch.parallelize(copy.deepcopy(whole))
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *args: calls.append(1) or stock(*args)))
    model, counts = model or vlm_tp_patch.parallelize(copy.deepcopy(whole)), []
    for each in whole, model:
        calls.clear()
        each(X)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def test_a_stem_whose_trial_differs_stays_as_it_is(monkeypatch):
    convolve, resize = nn.Conv2d._conv_forward, torch._C._nn._upsample_bicubic2d_aa
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda *args: convolve(*args).tanh())
    monkeypatch.setattr(torch._C._nn, "_upsample_bicubic2d_aa", lambda *args: resize(*args).clamp(min=0))
    whole = vit(img_size=40)  # a size of its own: trials are kept by size
    seen = operators(vlm_tp_patch.parallelize(copy.deepcopy(whole)), whole)
    assert {"convolution", "_upsample_bicubic2d_aa"} <= set(seen)


def test_the_stems_output_can_be_viewed_as_the_convolutions_can():
    class Flat(nn.Sequential):
        def forward(self, x):
            return F.relu(self[0](x)).view(len(x), -1)

    whole = Flat(nn.Conv2d(3, 4, 8, 8)).eval()
    assert "convolution" not in operators(vlm_tp_patch.parallelize(copy.deepcopy(whole)), whole)


def test_a_patch_embedding_that_wants_its_channels_last_gets_them_without_a_copy():
    whole = vit()
    got, want = (model.patch_embed(X) for model in (vlm_tp_patch.parallelize(copy.deepcopy(whole)), whole))
    assert got.is_contiguous() and not want.is_contiguous() and torch.allclose(got, want, atol=1e-5)
