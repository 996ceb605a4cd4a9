"""The parts of fast-kernels that need no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vlm_tp_patch.encoder.fused.mlp import Mlp
from vlm_tp_patch.integration.encoders import fused_layers
from vlm_tp_patch.integration.encoders.fused_layers import FusedLayers, _is_known_linear
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.telemetry import events


class Gated(nn.Module):
    def __init__(self, width, between=lambda x: x):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(16, 2 * width), nn.Linear(width, 16), between

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.between(F.silu(gate) * value))


class Plain(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.act, self.up, self.down, self.between = nn.GELU("tanh"), nn.Linear(16, 32), nn.Linear(32, 16), between

    def forward(self, x):
        return self.down(self.between(self.act(self.up(x))))


@torch.no_grad()
def tried(module):
    mlp = Mlp.of(module.eval(), _is_known_linear)
    if mlp:
        mlp.validate(torch.randn(7, 16))
    return mlp


@torch.no_grad()
@pytest.mark.parametrize(("flops", "width"), [(2 * 2048 * 16 * 90, 64), (2 * 2048 * 16 * 90 + 1, 30)])
def test_an_awkward_width_is_padded_for_one_call_if_that_is_worth_the_launches(monkeypatch, flops, width):
    monkeypatch.setattr("vlm_tp_patch.encoder.fused.mlp.MIN_FLOPS", flops)
    widths, x = [], torch.randn(2048, 16)
    module = Gated(30, lambda inner: widths.append(inner.shape[-1]) or inner)
    torch.testing.assert_close(tried(module).prepare(x)(), module(x))
    assert widths[-2:] == [width, 30] and tried(Gated(32)) is None


@pytest.mark.parametrize("between", [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: x.softmax(-1)])
def test_columns_that_affect_each_other_fail_the_trial(between):
    assert not tried(Gated(30, between)).pads


@torch.no_grad()
def test_gelu_joins_the_product_unless_the_mlp_does_more():
    calls, x = [], torch.randn(7, 16)
    module = Plain(lambda inner: calls.append(1) or inner)
    mlp, wanted = tried(module), module(x)
    calls.clear()
    torch.testing.assert_close(mlp.prepare(x)(), wanted)
    assert not calls
    assert not any(tried(Plain(between)).fuses for between in (lambda x: 1.1 * x, lambda x: x.clamp(max=6e4)))


@torch.no_grad()
def test_layers_of_different_types_keep_them_when_padded(monkeypatch):
    monkeypatch.setattr("vlm_tp_patch.encoder.fused.mlp.MIN_FLOPS", 0)
    module, x = Gated(30, torch.Tensor.float).bfloat16(), torch.randn(2048, 16).bfloat16()
    module.down.float()
    torch.testing.assert_close(tried(module).prepare(x)(), module(x), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.act.register_forward_hook(print),
        lambda own: setattr(own, "up", nn.Linear(16, 32)),
        lambda own: setattr(own.act, "forward", torch.relu),
        lambda own: nn.utils.parametrize.register_parametrization(own.up, "weight", nn.Tanh()),
        lambda own: setattr(own.act, "added", 1),
        lambda own: own.train(not own.training),
    ],
)
def test_a_changed_mlp_is_noticed(change):
    mlp = tried(Plain())
    assert mlp.is_unchanged()
    change(mlp.module)
    assert not mlp.is_unchanged()


def test_a_linear_layer_with_a_forward_of_its_own_is_not_bypassed():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    module = Plain()
    module.up = Adapted(16, 32)
    assert tried(module) is None


@torch.no_grad()
def test_a_layer_norm_that_fails_validation_runs_as_stock_and_says_so(monkeypatch):
    published, norm, x = [], nn.LayerNorm(16), torch.randn(7, 16)
    monkeypatch.setitem(events.readers, "test", published.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(fused_layers, "MIN_NORM_VALUES", 0)
    monkeypatch.setattr(fused_layers, "_suits_tensor_cores", lambda _: True)
    monkeypatch.setattr(fused_layers, "normalize", lambda x, _: x)
    [override] = FusedLayers(Edits(), events.TowerEvents("test", "the encoder")).overrides([norm])
    assert torch.equal(override.value(x), norm(x))
    assert [record.reason for record in published] == [fused_layers.CHANGED_OUTPUT]
