"""What decides about CUDA graphs without a GPU: the sizes that are replayed, and the calls that they serve."""

import pytest
import torch

from vlm_tp_patch.distributed.group import Group
from vlm_tp_patch.distributed.sync import Unsupported
from vlm_tp_patch.encoder.cuda_graph import tuning
from vlm_tp_patch.encoder.cuda_graph.signature import CuSeqlens, MaxSeqlen, Signature
from vlm_tp_patch.integration.encoders.graphs.samples import batch_for_each, several_items

MB = 2**20


class Region:
    """Its calls move a clock, and launches take up to 10 of it. Graphs hold 100 MB times the largest size."""

    num_layers = 0

    def __init__(self, monkeypatch, eager, replay, wrong=None):
        self.sizes, self.times, self.wrong = range(1, len(eager) + 1), (eager, replay), wrong
        self.now, self.queued, self.captured, self.attempts = 0, 0, [], 0
        monkeypatch.setattr(tuning.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(torch.cuda, "synchronize", self.wait)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 100 * MB * max(self.captured, default=0))

    def timed_call(self, size, replays):
        def call():
            seconds = self.times[replays][size - 1]
            self.now, self.queued = self.now + min(seconds, 10), max(0, seconds - 10)

        return call

    def wait(self):
        self.now, self.queued = self.now + self.queued, 0

    def capture(self, sizes):
        self.captured, self.attempts = list(sizes), self.attempts + 1

    def fault_at(self, size):
        return "it is wrong" if size == self.wrong else ""

    def clear(self):
        self.captured = []


def test_a_size_is_replayed_only_if_it_wins_its_own_timing(monkeypatch):
    region = Region(monkeypatch, eager=[10, 10, 10, 11], replay=[5, 12, 9, 12])
    assert tuning.tune(region, Group(), 1000 * MB) == ({1, 3}, 400 * MB, "")


def test_sizes_that_are_bound_by_the_gpu_are_not_captured_but_one_slow_timing_is_noise(monkeypatch):
    region = Region(monkeypatch, eager=[10, 30, 10, 12, 15, 18], replay=[3, 6, 9, 12, 15, 18])
    assert tuning.tune(region, Group(), 1000 * MB).sizes == {1, 2, 3} and region.captured == [1, 2, 3]
    assert region.attempts == 1


@pytest.mark.parametrize(("budget", "sizes"), [(1000, {1, 2, 3, 4}), (350, {1, 2, 3})])
def test_sizes_that_another_process_made_seem_slow_are_captured_after_all(monkeypatch, budget, sizes):
    region = Region(monkeypatch, eager=[10, 10, 16, 20, 11, 13], replay=[2.2, 4.4, 6.6, 8.8, 11, 13])
    assert tuning.tune(region, Group(), budget * MB).sizes == sizes == set(region.captured)


def test_the_launches_of_the_largest_sizes_decide_which_were_missed(monkeypatch):
    region = Region(monkeypatch, eager=[8, 10, 10, 10, 13, 13], replay=[1.9, 3.8, 5.7, 7.6, 9.5, 11.4])
    assert tuning.tune(region, Group(), 1000 * MB).sizes == {1, 2, 3, 4, 5}


def test_a_peers_slow_replay_counts_too(monkeypatch):
    class WithASlowPeer(Group):
        def all_gather_object(self, report):
            return [report, report._replace(message=(20, 6) if report.message == (6, 6) else report.message)]

    assert tuning.tune(Region(monkeypatch, [10, 10], [5, 6]), WithASlowPeer(), 1000 * MB).sizes == {1}


def test_the_largest_sizes_give_way_to_the_budget(monkeypatch):
    region = Region(monkeypatch, [10] * 8, [5] * 8)
    assert tuning.tune(region, Group(), 350 * MB) == ({1, 2, 3}, 300 * MB, "")


def test_no_capture_is_attempted_if_the_attempt_alone_could_use_up_the_budget(monkeypatch):
    region = Region(monkeypatch, [10], [5])
    assert tuning.tune(region, Group(), tuning.MIN_BUDGET - 1).reason == "the KV cache can spare 268 MB"
    assert not region.attempts


@pytest.mark.parametrize(("replay", "wrong", "reason"), [([5, 5], 1, "it is wrong"), ([20, 20], None, "")])
def test_graphs_are_freed_if_one_is_wrong_or_none_is_faster(monkeypatch, replay, wrong, reason):
    region = Region(monkeypatch, [10, 10], replay, wrong)
    assert tuning.tune(region, Group(), 1000 * MB) == (set(), 0, reason) and region.attempts and not region.captured


def packed(tokens, *bounds):
    cu_seqlens = torch.tensor([0, *bounds, tokens])
    return torch.zeros(tokens, 1, 8), cu_seqlens, torch.zeros(tokens, 4), cu_seqlens.diff().max(), True


def test_tokens_are_packed_if_they_come_with_cu_seqlens():
    x = torch.zeros(1, 100, 8)
    assert not Signature.of_block((x, None), ()).is_packed
    assert Signature.of_block((x, torch.tensor([0, 100])), ()).is_packed
    for values in (x[0], None), (x, torch.tensor([0, 100]), torch.zeros(3, 3)):
        with pytest.raises(Unsupported):
            Signature.of_block(values, ())


def test_a_call_gets_the_next_graph_of_its_form_or_none():
    signature = Signature.of_block(packed(100, 40), ())
    sizes = {1: 512, 513: 1024, 16384: 16384, 16385: 0}
    assert {tokens: tuning.padded_size(signature.block_sizes, tokens) for tokens in sizes} == sizes
    x, bounds, table, longest, flag = packed(100)
    others = [
        (x.half(), bounds, table, longest, flag),
        (x, bounds, table[:50], longest, flag),
        packed(100, *range(1, 99)),
    ]
    others.append((x, bounds, table, longest, False))
    assert [signature.matches(values, (), 100, 512) for values in (packed(100), *others)] == [True] + [False] * 4


def test_a_graph_for_windows_does_not_serve_a_longer_segment():
    signature = Signature.of_block(packed(640, *range(64, 640, 64)), ())
    assert (signature.specs[1], signature.specs[3]) == (CuSeqlens(64, torch.int64), MaxSeqlen(64, torch.int64))
    assert [signature.matches(packed(128, end), (), 128, 512) for end in (64, 65)] == [True, False]


def test_each_budget_that_a_batch_can_reach_gets_a_small_one():
    assert batch_for_each([256, 320, 512, 640, 768, 1024], [256, 256], max_items=3) == {
        256: [0],
        512: [1, 0],
        768: [1, 1, 0],
    }
    assert batch_for_each([128, 256, 384], [200, 20, 100, 900], max_items=8) == {128: [1], 256: [0], 384: [0, 2]}
    assert several_items([200, 20, 100, 900], 384, max_items=8) == [2, 1, 0]
