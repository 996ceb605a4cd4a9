"""A shallow ModuleGuard notices changes of structure and settings, and tolerates weights and our own shards."""

import copy
import functools
import weakref

import pytest
import torch
from timm.layers import Mlp
from torch import nn

from vlm_tp_patch.distributed.group import Group
from vlm_tp_patch.encoder.overrides import is_our_override
from vlm_tp_patch.encoder.strategies.tensor_parallel.linear import ColumnLinear
from vlm_tp_patch.encoder.validate.guard import ModuleGuard

CHANGES = {
    "a setting": lambda mlp: setattr(mlp.act, "approximate", "tanh"),
    "a setting that becomes a tensor": lambda mlp: setattr(mlp.drop1, "p", torch.zeros(2)),
    "a deleted setting": lambda mlp: delattr(mlp.act, "approximate"),
    "a replaced part": lambda mlp: setattr(mlp, "act", nn.GELU().eval()),
    "a removed part": lambda mlp: setattr(mlp, "fc1", None),
    "an added part": lambda mlp: setattr(mlp, "extra", nn.Tanh().eval()),
    "a class": lambda mlp: setattr(mlp.act, "__class__", nn.Tanh),
    "a part's forward": lambda mlp: setattr(mlp.fc1, "forward", torch.tanh),
    "training mode": lambda mlp: mlp.fc1.train(),
}


def guarded():
    mlp = Mlp(8, 16)
    guard = ModuleGuard(mlp, ["fc1", "act", "drop1"])
    assert guard.has_changed()  # until it leaves training mode
    mlp.eval()
    return guard


@pytest.mark.parametrize("prepare", [lambda guard: guard, copy.deepcopy], ids=["original", "copy"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(change, prepare):
    guard = prepare(guarded())
    assert not guard.has_changed()
    change(guard.model)
    assert guard.has_changed() and copy.deepcopy(guard).has_changed()


def test_new_weights_and_a_shard_are_no_change_and_the_full_weight_is_freed():
    guard = guarded()
    mlp = guard.model.double()
    mlp.load_state_dict(Mlp(8, 16).state_dict(), assign=True)
    full = weakref.ref(mlp.fc1)
    mlp.fc1 = ColumnLinear(mlp.fc1, "fc1", Group(0, 2), 8, 1).eval()
    assert not guard.has_changed() and guard.can_inline_parts() and full() is None


def test_a_users_wrapper_of_our_forward_is_not_taken_for_ours():
    ours = ModuleGuard(nn.Linear(1, 1)).has_changed
    wrapper = functools.wraps(ours)(lambda: not ours())
    assert is_our_override(ours) and is_our_override(functools.partial(ours)) and is_our_override(ours.__self__)
    assert not is_our_override(wrapper) and not is_our_override(functools.partial(wrapper))
