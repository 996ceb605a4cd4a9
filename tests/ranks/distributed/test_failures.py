"""Whatever goes wrong on one rank is raised on all, and none is left waiting."""

import copy
import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from towers import error, ranks, vit

import vlm_tp_patch
from vlm_tp_patch.distributed import group
from vlm_tp_patch.distributed.ragged import RaggedGather, RaggedLayout
from vlm_tp_patch.encoder import pytree
from vlm_tp_patch.encoder.inspect.items import Items
from vlm_tp_patch.encoder.inspect.joins import Concat

X = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
STEPS = {
    "cutting": (Items, "call_for"),
    "taking apart": (pytree, "flatten"),
    "packing": (RaggedLayout, "pack"),
    "allocating": (RaggedGather, "__init__"),
    "unpacking": (RaggedLayout, "unpack"),
    "joining": (Concat, "join"),
    "rebuilding": (pytree, "unflatten"),
}


def raised_by(function, *args):
    try:
        function(*args)
    except Exception as raised:
        return f"{type(raised).__name__}: {raised}"


def fail_each_step():
    def out_of_memory(*_):
        raise MemoryError("no room")

    whole, found = vit(), {}
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="data")
    model(X[:2])
    for name, (owner, step) in STEPS.items():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setattr(owner, step, out_of_memory)
            message = raised_by(model, X[:2])
        found[name] = message, error(model(X[:2]), whole(X[:2])) < 1e-5
    return found


@pytest.mark.old_timm
def test_a_failure_at_any_step_of_sharing_is_raised_on_all_and_the_next_call_works():
    peer = "PeerError: the vision encoder failed on rank 1: MemoryError: no room"
    for found, message in zip(ranks(3, fail_each_step, timeout=60), (peer, "MemoryError: no room", peer)):
        assert found == dict.fromkeys(STEPS, (message, True))


def different_inputs(mode):
    model, odd = vlm_tp_patch.parallelize(vit(), mode=mode), dist.get_rank() == 1
    one_bit = X.clone()
    one_bit.view(torch.int32)[3, 2, 15, 15] ^= 1
    others = {"one bit": one_bit, "order": X.flip(0), "sign": -X, "count": X[:1], "type": X.double(), "none": None}
    found = {name: raised_by(model, other if odd else X) for name, other in others.items()}
    found["method"] = raised_by(model.forward_features if odd else model, X)
    found["option"] = raised_by(model.get_intermediate_layers, X, 1 + odd)
    return found, raised_by(model, X.to(memory_format=torch.channels_last) if odd else X)


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_different_inputs_are_a_value_error_on_all_ranks(mode):
    for found, for_equal_values in ranks(3, different_inputs, mode, timeout=60):
        assert all(text.startswith("ValueError: ranks 0 and 1 were given different") for text in found.values()), found
        assert for_equal_values is None


def with_dropout():
    whole = vit(pos_drop_rate=0.5).train()
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights")
    outputs = [(torch.manual_seed(1), own(X))[1] for own in (model, whole)]
    torch.manual_seed(dist.get_rank())
    return error(*outputs), raised_by(model, X)


def test_weights_mode_refuses_random_numbers_that_differ_among_ranks():
    for with_one_seed, message in ranks(2, with_dropout):
        assert with_one_seed < 1e-5 and "ValueError" in message and "the seed of its random numbers" in message


def fail_between_all_reduces():
    group.FAILURE_TIMEOUT = timedelta(seconds=1)
    model = vlm_tp_patch.parallelize(vit(), mode="weights")
    on_all = raised_by(model, X[:, :2]), raised_by(model, X)
    if dist.get_rank() == 1:
        model.blocks[1].norm1.register_forward_hook(lambda *_: 1 / 0)
    return on_all, raised_by(model, X)


@pytest.mark.old_timm
def test_in_weights_mode_a_failing_rank_frees_its_peers():
    (on_all, first), (_, second) = ranks(2, fail_between_all_reduces, timeout=60)
    assert "channels" in on_all[0] and on_all[1] is None  # an error on all ranks leaves the group usable
    assert first.startswith("RuntimeError") and "by zero" in second


def bad_argument_on_one_rank():
    return raised_by(functools.partial(vlm_tp_patch.parallelize, mode="rows" if dist.get_rank() else "data"), vit())


def test_a_bad_argument_on_one_rank_is_named_on_all():
    assert all("mode='rows' is not valid" in message for message in ranks(2, bad_argument_on_one_rank, timeout=60))


def one_stays_away(absent):
    group.TorchGroup.barrier.__defaults__ = (timedelta(seconds=1),)
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == absent:
        return store.wait(["gave up"])
    message = raised_by(vlm_tp_patch.parallelize, vit())
    store.set("gave up", "")
    return message


@pytest.mark.parametrize("absent", [0, 1])
def test_start_up_does_not_wait_for_ever(absent):
    message = ranks(2, one_stays_away, absent, timeout=60)[1 - absent]
    assert f"rank {absent} has ended, or did not join rank {1 - absent} within 1 s" in message


def long_messages():
    return group.TorchGroup().all_gather_object("x" * 3 * group.MESSAGE_BYTES * dist.get_rank())


def test_a_message_longer_than_its_slot():
    assert ranks(2, long_messages) == [["", "x" * 3 * group.MESSAGE_BYTES]] * 2
