"""The tiles of one item in a tower of vLLM's kind, and weights that are borrowed for one call."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from towers import ranks

from vlm_tp_patch.distributed.group import TorchGroup, all_are_failing
from vlm_tp_patch.encoder import unshard
from vlm_tp_patch.encoder.overrides import overridden
from vlm_tp_patch.integration.encoders.native.choosing import ChoosingSharer, Whole
from vlm_tp_patch.integration.encoders.native.sharing import ROOM, Sharer
from vlm_tp_patch.telemetry import events, records

ENDINGS = {
    "independent": lambda y, mask: y * mask,
    "faintly mixed": lambda y, mask: y + 1e-6 * y.mean(0),
    "numbered": lambda y, mask: y + torch.arange(len(y))[:, None],
    "counted": lambda y, mask: y * len(y),
    "a pair": lambda y, mask: (y, y),
    "five or none": lambda y, mask: y.view(5, -1),
}


class Tower(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending, self.tiles = nn.Linear(48, 8), ending, []

    def forward(self, pixels, mask):
        self.tiles.append(len(pixels))
        return self.ending(self.layer(pixels.flatten(1)), mask)


@torch.no_grad()
def _one_item_of_five_tiles():
    found, published = {}, []
    events.readers["test"] = published.append
    for name, ending in ENDINGS.items():
        torch.manual_seed(0)
        tower, pixels, mask = Tower(ending), torch.randn(5, 3, 4, 4), torch.randn(5, 1)
        sharer, item = Sharer.of_whole(TorchGroup(), {"eyes": tower}), ("image", {"x": SimpleNamespace(data=pixels)})
        wanted = tower(pixels, mask=mask)
        for _ in range(3):  # it is watched, tried, and then only shared
            tower.tiles.clear()
            (got,) = sharer.step([item], lambda _: [tower(pixels, mask=mask)], pixels.device)  # noqa: B023
            torch.testing.assert_close(got, wanted)
        found[name] = tower.tiles, *(own.reason for own in published if isinstance(own, records.Fallback))
        published.clear()
    return found


def test_tiles_are_shared_only_if_each_stands_alone():
    for rank, found in enumerate(ranks(2, _one_item_of_five_tiles)):
        assert found.pop("independent") == ([3 - rank],)
        assert {name: tiles for name, (tiles, _) in found.items()} == dict.fromkeys(list(ENDINGS)[1:], [5])
        reasons = ["other tiles", "its place", "other features", "a row for each tile", "raised RuntimeError"]
        assert all(part in reason for part, (_, reason) in zip(reasons, found.values())), found


# For each tower, its ending and its second argument in four calls.
LATER = {
    "a number for each": (lambda y, own: y * torch.tensor(own[: len(y)])[:, None], [[1] * 4] * 3 + [[1, 2, 3, 4]]),
    "an option that mixes": (lambda y, mixes: y + mixes * y.mean(0), [False] * 3 + [True]),
    "cut to the longest": (lambda y, own: y[:, : own.max()], [torch.full([4], 8)] * 3 + [torch.tensor([8, 8, 3, 3])]),
    "columns first": (lambda y, _: y.view(-1, 2, 4).transpose(1, 2), [None] * 4),
}


@torch.no_grad()
def _later_calls():
    for name, (ending, seconds) in LATER.items():
        torch.manual_seed(0)
        tower, pixels = Tower(ending), torch.randn(4, 3, 4, 4)
        sharer, item = Sharer.of_whole(TorchGroup(), {"eyes": tower}), ("image", {"x": SimpleNamespace(data=pixels)})
        for second in seconds:
            wanted = tower(pixels, second)
            (got,) = sharer.step([item], lambda _: [tower(pixels, second)], pixels.device)  # noqa: B023
            torch.testing.assert_close(got, wanted, check_stride=True, msg=name)
    return tower.tiles[-1]


def test_a_trial_vouches_for_no_other_form_of_call_and_strides_are_kept():
    assert ranks(2, _later_calls) == [2, 2]


@torch.no_grad()
def _room_for_a_pooled_item():
    tower, pixels = Tower(ENDINGS["independent"]), torch.randn(5, 3, 4, 4)
    whole = Whole(tower, [], [])
    sharer, item = ChoosingSharer(TorchGroup(), {"eyes": whole}), ("image", {"x": SimpleNamespace(data=pixels)})
    sharer.rehearse([item], lambda _: [tower(pixels, 1).mean(0)], pixels.device)
    return sharer.take_room(10**6) / tower(pixels, 1).nbytes


def test_room_is_taken_for_the_tiles_features_where_they_outweigh_the_items():
    assert ranks(2, _room_for_a_pooled_item) == [ROOM, ROOM]


class WithRollCall(TorchGroup):
    def all_are_failing(self):
        return all_are_failing(dist.group.WORLD)


def _two_tensors_for_one_item():
    pixels = torch.randn(1, 3, 4, 4)
    item = ("image", {"x": SimpleNamespace(data=pixels)})
    return len(Sharer.of_whole(WithRollCall(), {}).step([item], lambda _: [pixels, pixels], pixels.device))


def test_an_encoder_that_returns_too_many_tensors_is_not_cut_short():
    assert ranks(2, _two_tensors_for_one_item) == [2, 2]  # for vLLM's own check to refuse


def _borrowed(dtype):
    """As vLLM cuts them: q, k and v of unequal widths along the outputs, and a projection along its inputs."""
    torch.manual_seed(0)
    unshard.MOST_BYTES, rank, size = 2 * 24 * 5 * 4, dist.get_rank(), dist.get_world_size()
    wholes = [{"qkv": torch.randn(24, 5), "bias": torch.randn(24), "out": torch.randn(5, 12)} for _ in range(3)]
    wholes = [{key: own.to(dtype) for key, own in whole.items()} for whole in wholes]

    def of_each(whole):
        return torch.cat([run.chunk(size)[rank] for run in whole.split([12, 6, 6])])

    tables = [
        {"qkv": of_each(w["qkv"]), "bias": of_each(w["bias"]), "out": w["out"].chunk(size, 1)[rank]} for w in wholes
    ]
    cuts = {"qkv": (0, (4, 2, 2)), "bias": (0, (4, 2, 2)), "out": (1, (4,))}
    shards = [unshard.Shard(table, key, *cut) for table in tables for key, cut in cuts.items()]
    with overridden(unshard.borrow(TorchGroup(), shards)):
        torch.testing.assert_close(tables, wholes, rtol=0, atol=0)
    return [tuple(own.shape) for own in tables[0].values()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_borrowed_weights_are_the_whole_ones_and_go_back(dtype):
    assert ranks(3, _borrowed, dtype) == [[(8, 5), (8,), (5, 4)]] * 3
