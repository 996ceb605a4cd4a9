"""The changes that end an encoder's CUDA graphs, and those that don't."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from vlm_tp_patch.encoder.cuda_graph.graph import AddressGuard
from vlm_tp_patch.encoder.cuda_graph.staleness import StalenessCheck

CHANGES = {
    "a buffer that a graph reads": lambda tower: setattr(tower.input_norm, "mean", torch.zeros(4)),
    "a block's method": lambda tower: setattr(type(tower.blocks[0]), "attend", lambda _, x: 2 * x),
    "a list": lambda tower: setattr(tower, "global_layers", [0]),
    "a list, in place": lambda tower: tower.global_layers.append(0),
    "the config": lambda tower: setattr(tower.config, "feature_layer", -2),
}


def checked_tower():
    class Block(nn.Linear):
        def attend(self, x):
            return x

    tower = nn.Module()
    tower.blocks, tower.input_norm = nn.ModuleList([Block(4, 4), Block(4, 4)]), nn.Module()
    tower.config, tower.global_layers = SimpleNamespace(feature_layer=-1), [1]
    tower.input_norm.register_buffer("mean", torch.ones(4))
    tower.register_buffer("positions", torch.ones(4))
    return tower.eval(), StalenessCheck([tower], [AddressGuard([*tower.parameters(), tower.input_norm.mean])])


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    tower, check = checked_tower()
    assert not check.has_changed()
    CHANGES[change](tower)
    assert check.has_changed()


def test_a_cache_that_no_graph_reads_may_grow():
    tower, check = checked_tower()
    tower.positions = torch.ones(8)
    assert not check.has_changed()
