"""The parts of fast-kernels that need no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vlm_tp_patch.encoder.analysis.probe import Unfit
from vlm_tp_patch.encoder.fast.stacks.form import Form
from vlm_tp_patch.encoder.fast.widths import Mlp


class Gated(nn.Module):
    def __init__(self, width, between=lambda x: x):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(16, 2 * width), nn.Linear(width, 16), between

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.between(F.silu(gate) * value))


def mlp_of(module):
    return Mlp.unaligned(module, lambda layer: isinstance(layer, nn.Linear))


@torch.no_grad()
def test_an_awkward_width_is_padded_for_one_call():
    widths, x = [], torch.randn(7, 16)
    module = Gated(30, lambda inner: widths.append(inner.shape[-1]) or inner)
    torch.testing.assert_close(mlp_of(module).padded(x), module(x))
    assert widths == [64, 30] and mlp_of(module).passes_trial(x) and mlp_of(Gated(32)) is None


@torch.no_grad()
@pytest.mark.parametrize("between", [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: x.softmax(-1)])
def test_columns_that_affect_each_other_fail_the_trial(between):
    assert not mlp_of(Gated(30, between)).passes_trial(torch.randn(7, 16))


def packed(tokens, *bounds):
    return torch.zeros(tokens, 1, 8), torch.tensor([0, *bounds, tokens]), torch.zeros(tokens, 4), True


def test_a_call_gets_the_next_graph_of_its_form_or_none():
    form = Form.candidates(packed(100, 40), ())[0]
    assert [form.size_for(form.count_in(packed(tokens), ())) for tokens in (1, 513, 16384, 16385)] == [
        512,
        1024,
        16384,
        0,
    ]
    x, bounds, table, flag = packed(100)
    others = (x.half(), bounds, table, flag), (x, bounds, table[:50], flag), (x, bounds, table, False)
    assert [form.count_in(values, ()) for values in others] == [0] * 3


def test_a_trial_repeats_the_segments_that_were_seen():
    assert Form.candidates(packed(100, 40), ())[0].values[1].example(250).tolist() == [0, 40, 100, 140, 200, 240, 250]
    with pytest.raises(Unfit):
        Form.candidates((torch.zeros(100, 8), torch.zeros(3, 3)), ())[0].values[1].example(250)
