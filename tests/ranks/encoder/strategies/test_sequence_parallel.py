"""One item, divided by its tokens: the same result from a part of the arithmetic on each rank."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from divisible import PACKED, TOWERS, noise, patches, qwen3
from sweep.compare import difference
from torch import nn
from towers import compared, half_precision_ratio, photographs, ranks, real_vit, vit

import vlm_tp_patch
from vlm_tp_patch.distributed import group
from vlm_tp_patch.encoder import rates
from vlm_tp_patch.telemetry import events, records


def divide(names, mode="auto"):
    found = {}
    for name in names:
        whole, call = TOWERS[name]()
        found[name] = compared(call, vlm_tp_patch.parallelize(copy.deepcopy(whole), mode=mode), whole)
    return found


@pytest.mark.parametrize("size, most", [(2, 0.6), pytest.param(3, 0.45, marks=pytest.mark.slow)])
def test_the_busiest_rank_does_a_part_of_one_items_arithmetic(size, most):
    for found in ranks(size, divide, list(TOWERS), link="free"):
        for name, outcome in found.items():
            assert outcome.difference is None and outcome.share <= most, (name, outcome)


@pytest.mark.old_timm
def test_timms_vit_is_divided_on_any_release():
    for found in ranks(2, divide, ["a class token"], link="free"):
        assert found["a class token"].difference is None and found["a class token"].share <= 0.6


@pytest.mark.parametrize("link, mode", [("dear", "auto"), ("free", "data")])
def test_a_slow_link_or_data_mode_leaves_one_item_whole(link, mode):
    for found in ranks(2, divide, ["a class token"], mode, link=link):
        assert found["a class token"].difference is None and found["a class token"].share == pytest.approx(1, abs=0.02)


def traffic(model, *arguments):
    """A repeated call's split, its all-gathers and its messages."""
    model(*arguments)
    published, counts = [], {"all_gather_into": 0, "all_gather_object": 0}
    events.readers["test"] = published.append
    with pytest.MonkeyPatch.context() as patch:
        for name in counts:

            def counted(*args, name=name, original=getattr(group.TorchGroup, name)):  # noqa: B008
                counts[name] += 1
                return original(*args)

            patch.setattr(group.TorchGroup, name, counted)
        model(*arguments)
    (record,) = [record for record in published if isinstance(record, records.CallRecord)]
    return record.split, counts["all_gather_into"], counts["all_gather_object"] - 1  # one compares the inputs


def choices():
    model = vlm_tp_patch.parallelize(qwen3())
    calls = [(1, 8, 8)], [(2, 8, 8)], [(1, 8, 8)] * 2, [(1, 16, 16), (1, 2, 2), (1, 2, 2)]
    return [traffic(model, *patches(*grids)) for grids in calls]


def test_each_call_gets_its_own_split_and_a_known_shape_saves_a_message():
    outputs = 2  # of the last block, and of the one that feeds the deep stack
    first, second = ranks(2, choices, link="free")
    assert first == second
    image, clip, equal, unequal = first
    assert image == ("tokens", PACKED["depth"] + outputs, 1)
    assert clip == ("tokens", outputs, 1)  # each rank has a frame, so no keys travel
    assert equal == ("items", 1, 2)
    assert unequal[0] == "mixed"


class Mixing(nn.Module):
    """Looks at the other tokens, outside attention."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + 1e-2 * x.roll(1, 1))


class Tapped(nn.Module):
    """Keeps a value from inside a block for later."""

    def __init__(self):
        super().__init__()
        self.tower = vit()

        def keep(mlp, x):
            mlp.kept = type(mlp).forward(mlp, x)
            return mlp.kept

        mlp = self.tower.blocks[0].mlp
        mlp.forward = keep.__get__(mlp)

    def forward(self, x):
        return self.tower(x) + self.tower.blocks[0].mlp.kept.mean((1, 2))[:, None]


class ByLength(nn.Module):
    """Acts only on more tokens than a trial has."""

    def forward(self, x):
        return x * max(1, x.shape[1] / 20)


def hard_towers():
    mixing, eager, by_length = vit(), vit(), vit()
    by_length.blocks[1].ls1 = ByLength()
    mixing.blocks[1].mlp = Mixing(mixing.blocks[1].mlp)
    eager.blocks[1].attn.fused_attn = False
    return [
        compared(lambda m: m(noise(1, 3, 32, 32)), vlm_tp_patch.parallelize(copy.deepcopy(whole)), whole)
        for whole in (mixing, eager, Tapped(), by_length)
    ]


def test_a_tower_that_fails_the_trial_runs_whole_and_says_why():
    reasons = "mixes its tokens outside attention", "scaled_dot_product_attention", "", "forward of its own"
    for outcomes in ranks(2, hard_towers, link="free"):
        for outcome, reason in zip(outcomes, reasons):
            assert outcome.difference is None and outcome.share > 0.95 and reason in outcome.fallbacks, outcome


def with_hooks():
    whole, x, seen = vit(), noise(1, 3, 32, 32), []
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    model(x)
    hooked = [whole, model][: 2 - dist.get_rank()]  # on one rank alone
    hooks = [own.blocks[0].attn.register_forward_hook(lambda *values: seen.append(values[-1])) for own in hooked]
    during = compared(lambda m: m(x), model, whole)
    for hook in hooks:
        hook.remove()
    return during, difference(seen[-1], seen[0]), compared(lambda m: m(x), model, whole)


def test_no_item_is_divided_while_it_has_hooks():
    for during, seen, afterwards in ranks(2, with_hooks, link="free"):
        assert during.difference is None and seen is None and "it has forward hooks" in during.fallbacks
        assert afterwards.difference is None and afterwards.share < 0.7


def with_timms_hooks():
    whole, x = vit(), noise(1, 3, 32, 32)
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    model(x)
    taps = {own: timm.models.FeatureHooks([{"module": "blocks.0"}], own.named_modules()) for own in (whole, model)}
    return compared(lambda m: (m(x), taps[m].get_output(x.device)), model, whole)


def test_a_block_that_timms_hooks_read_gives_them_all_tokens():
    for outcome in ranks(2, with_timms_hooks, link="free"):
        assert outcome.difference is None and outcome.share < 0.7


def after_odd_calls():
    whole, x = vit(), noise(1, 3, 32, 32)
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    with pytest.raises(AssertionError, match="divisible"):
        model(noise(1, 3, 33, 33))
    with torch.autocast("cpu"):
        model(x)
    return compared(lambda m: m(x), model, whole)


def test_bad_input_or_autocast_does_not_end_the_split():
    for outcome in ranks(2, after_odd_calls, link="free"):
        assert outcome.difference is None and outcome.share < 0.7


def fail_midway(is_known, times):
    whole, x, failing, results = vit(depth=3), noise(1, 3, 32, 32), [], []
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))

    class Failing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if failing and dist.get_rank() == 1 and function is F.linear and args[1].data_ptr() == failing[-1]:
                failing.pop()
                raise MemoryError("no room")
            return function(*args, **(kwargs or {}))

    for place in model.patch_embed.proj, model.blocks[1].attn.proj, model.head:
        model(x if is_known else x[..., :16])
        failing[:] = [place.weight.data_ptr()] * times
        try:
            with Failing():
                results.append(difference(model(x), whole(x).detach()))
        except Exception as error:
            results.append(str(error))
    return results, compared(lambda m: m(x), model, whole)


@pytest.mark.parametrize("is_known", [False, True])
def test_a_rank_that_fails_between_gathers_leaves_none_waiting(is_known):
    for messages, afterwards in ranks(3, fail_midway, is_known, 2, link="free", timeout=60):
        assert all("no room" in message for message in messages)
        assert afterwards.difference is None and afterwards.share < 0.7


def test_a_failure_of_the_divided_call_alone_makes_it_run_whole():
    for messages, afterwards in ranks(2, fail_midway, True, 1, link="free", timeout=60):
        assert messages[0] is None
        assert afterwards.difference is None and afterwards.share > 0.95


def tiny_image():
    whole = vit(class_token=False, global_pool="avg")
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole))
    return [compared(lambda m, side=side: m(noise(1, 3, side, side)), model, whole) for side in (32, 8, 32)]


def test_fewer_tokens_than_ranks():
    for before, tiny, after in ranks(2, tiny_image, link="free"):
        assert before.difference is tiny.difference is after.difference is None and after.share < 0.8


def measured():
    return rates.measure(group.TorchGroup(), torch.device("cpu"), torch.float32)


def test_all_ranks_get_the_same_measured_rates():
    first, second = ranks(2, measured, link=None)
    assert first == second and all(0 < rate < float("inf") for rate in first)


def on_a_photograph():
    whole, cat = real_vit(), photographs(224)[:1]
    outcome = compared(lambda m: m(cat), vlm_tp_patch.parallelize(copy.deepcopy(whole)), whole)
    return outcome, half_precision_ratio(whole, vlm_tp_patch.parallelize, cat, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.thorough
def test_real_weights():
    for outcome, ratio in ranks(2, on_a_photograph, link="free"):
        assert outcome.difference is None and outcome.share <= 0.6 and ratio <= 1.5
