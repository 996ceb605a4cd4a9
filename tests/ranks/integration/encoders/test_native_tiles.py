"""The tiles of one item in a native tower go through the common executor, on a replicated tower and on a replica."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from towers import ranks

from vlm_tp_patch.distributed.group import TorchGroup, all_are_failing
from vlm_tp_patch.encoder.cost_model import CostModel
from vlm_tp_patch.encoder.replica import NativeTower
from vlm_tp_patch.integration.encoders.native.encoder import GATHER_WORKSPACE, NativeEncoder
from vlm_tp_patch.telemetry import events, records

ENDINGS = {
    "independent": lambda y, mask: y * mask,
    "a pair": lambda y, mask: (y, -y),
    "faintly mixed": lambda y, mask: y + 1e-4 * y.mean(0),
    "numbered": lambda y, mask: y + torch.arange(len(y))[:, None],
    "counted": lambda y, mask: y * len(y),
    "five or none": lambda y, mask: y.view(5, 8),
}
SEEN = []  # the tiles in each call of a tower


class Tower(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(48, 8), ending

    def forward(self, pixels, mask):
        SEEN.append(len(pixels))
        return self.ending(self.layer(pixels.flatten(1)), mask)


def encoder_for(tower, is_sharded=False, group=None):
    CostModel.tensor_parallel = lambda *_: float("inf")
    model = nn.ModuleDict({"eyes": tower})
    return NativeEncoder(model, group or TorchGroup(), {"eyes": NativeTower(tower)}, is_sharded)


def item_of(pixels):
    return "image", {"x": SimpleNamespace(data=pixels)}


def encode_one_item(encoder, pixels, call):
    """Return what `call` gives inside the encoder's call."""
    results = []
    encoder.execute([item_of(pixels)], lambda *_: results.append(call()) or [pixels], pixels.device)
    return results[0]


@torch.no_grad()
def _one_item_of_five_tiles(is_sharded):
    found, published = {}, []
    events.readers["test"] = published.append
    for name, ending in ENDINGS.items():
        torch.manual_seed(0)
        tower, pixels, mask = Tower(ending), torch.randn(5, 3, 4, 4), torch.randn(5, 1)
        encoder, wanted = encoder_for(tower, is_sharded), tower(pixels, mask=mask)
        encoder.warm_up([item_of(pixels)] * 2, lambda _: [tower(pixels, mask) is None or pixels] * 2, pixels.device)  # noqa: B023
        for _ in range(2):  # the first call includes the validation
            SEEN.clear()
            torch.testing.assert_close(encode_one_item(encoder, pixels, lambda: tower(pixels, mask=mask)), wanted)  # noqa: B023
        found[name] = list(SEEN), *(record.reason for record in published if isinstance(record, records.Fallback))
        published.clear()
    return found


@pytest.mark.parametrize("is_sharded", [False, True])
def test_tiles_are_data_parallel_only_if_they_are_independent(is_sharded):
    for rank, found in enumerate(ranks(2, _one_item_of_five_tiles, is_sharded)):
        assert found.pop("independent") == found.pop("a pair") == ([3 - rank],)
        assert {name: tiles for name, (tiles, _) in found.items()} == dict.fromkeys(list(ENDINGS)[2:], [5])
        reasons = ["affect each other"] * 3 + ["RuntimeError"]
        assert all(part in reason for part, (_, reason) in zip(reasons, found.values())), found


# For each tower, its ending and its second argument in four calls.
LATER = {
    "a number for each": (lambda y, each: y * torch.tensor(each[: len(y)])[:, None], [[1] * 4] * 3 + [[1, 2, 3, 4]]),
    "an option that mixes": (lambda y, mixes: y + mixes * y.mean(0), [False] * 3 + [True]),
    "cut to the longest": (lambda y, n: y[:, : n.max()], [torch.full([4], 8)] * 3 + [torch.tensor([8, 8, 3, 3])]),
    "columns first": (lambda y, _: y.view(-1, 2, 4).transpose(1, 2), [None] * 4),
}


@torch.no_grad()
def _later_calls():
    for name, (ending, seconds) in LATER.items():
        torch.manual_seed(0)
        tower, pixels = Tower(ending), torch.randn(4, 3, 4, 4)
        encoder = encoder_for(tower)
        for second in seconds:
            wanted = tower(pixels, second)
            got = encode_one_item(encoder, pixels, lambda: tower(pixels, second))  # noqa: B023
            torch.testing.assert_close(got, wanted, check_stride=True, msg=name)
    return SEEN[-1]


def test_validation_vouches_for_no_other_signature_and_strides_are_kept():
    assert ranks(2, _later_calls) == [2, 2]


@torch.no_grad()
def _with_a_gate_that_later_weights_open():
    tower, pixels = Tower(None), torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    tower.gate = nn.Parameter(torch.zeros(()))
    tower.layer.weight.copy_(torch.linspace(-1, 1, 8 * 48).view(8, 48)), tower.layer.bias.zero_()
    tower.__class__ = Gated
    encoder = encoder_for(tower)
    for gate in 0, 0, 1:
        tower.gate.fill_(gate)
        torch.testing.assert_close(encode_one_item(encoder, pixels, lambda: tower(pixels)), tower(pixels))
    return True


class Gated(Tower):
    def forward(self, pixels):
        y = self.layer(pixels.flatten(1))
        return y + self.gate * y.mean(0)


def test_dummy_weights_do_not_hide_that_tiles_affect_each_other():
    assert ranks(2, _with_a_gate_that_later_weights_open) == [True] * 2


@torch.no_grad()
def _reserved_for_a_pooled_item():
    tower, pixels = Tower(ENDINGS["independent"]), torch.randn(5, 3, 4, 4)
    encoder = encoder_for(tower, is_sharded=True)
    encoder.warm_up([item_of(pixels)], lambda _: [tower(pixels, 1).mean(0)], pixels.device)
    return encoder.reserve(10**6) / tower(pixels, 1).nbytes


def test_memory_is_reserved_for_the_tiles_features_where_they_outweigh_the_items():
    assert ranks(2, _reserved_for_a_pooled_item) == [GATHER_WORKSPACE] * 2


class WithRollCall(TorchGroup):
    def all_are_failing(self):
        return all_are_failing(dist.group.WORLD)

    def abort(self, *_, **__):
        pass


def _two_tensors_for_one_item():
    pixels = torch.randn(1, 3, 4, 4)
    encoder = encoder_for(Tower(None), group=WithRollCall())
    return len(encoder.execute([item_of(pixels)], lambda _: [pixels, pixels], pixels.device))


def test_an_encoder_that_returns_too_many_tensors_is_not_cut_short():
    assert ranks(2, _two_tensors_for_one_item) == [2, 2]  # for vLLM's own check to refuse
