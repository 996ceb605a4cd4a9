"""A seeded sample of the sweep, and that its verdicts can fail."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
from sweep import run, table
from sweep.compare import difference
from sweep.ranks import Ranks
from sweep.subjects import Call, Subject
from sweep.verdicts import MODES, SHARED, WHOLE, WRONG, judge
from torch import nn

import vlm_tp_patch

SEED = 3


@pytest.mark.thorough
def test_a_sample_has_nothing_wrong_and_is_really_shared():
    towers = {**run.choose(sample=2, seed=SEED), **run.choose(only=["test_vit", "SiglipVisionModel"])}
    results = {result.name: result for result in run.sweep(towers)}
    assert table.wrong(list(results.values())) == []
    for name in ("test_vit", "SiglipVisionModel"):
        outcomes = results[name].outcomes
        assert [outcomes[mode].verdict for mode in MODES] == [SHARED] * 3
        assert outcomes["data"].shares["equal items"] == {"2": 0.5, "3": 0.5}
        assert max(outcomes["weights"].shares["equal items"].values()) < 0.9


@pytest.mark.parametrize(
    "fault, verdict, problem",
    [
        (lambda output: output, WHOLE, ""),
        (lambda output: output * 1.0001, WRONG, "off by 1.0e-04"),
        (lambda output: 1 / 0, WRONG, "ZeroDivisionError"),
        (lambda output: time.sleep(60), WRONG, "a rank hangs"),
    ],
)
def test_a_fault_on_one_rank_is_found(monkeypatch, fault, verdict, problem):
    def parallelize(model, mode):
        if dist.get_rank() == 1:
            model.register_forward_hook(lambda layer, inputs, output: fault(output))
        return model

    monkeypatch.setattr(vlm_tp_patch, "parallelize", parallelize)
    subject = Subject("linear")
    subject.add(nn.Linear(4, 4), [Call("equal items", torch.randn(2, 4))])
    with contextlib.closing(Ranks(2, [subject], time_limit=30)) as ranks:
        ranks.ask("notes")
        ranks.time_limit = 0.5 if "hangs" in problem else 30
        outcome = judge(subject, "data", [ranks])
    assert outcome.verdict == verdict and problem in "".join(outcome.problems)


def test_types_keys_order_and_shapes_count():
    one = torch.ones(2)
    want = {"first": one, "second": (one, None)}
    assert difference({"first": one.clone(), "second": (one, None)}, want) is None
    for got in (
        {"second": (one, None), "first": one},
        {"first": one, "second": [one, None]},
        {"first": one, "second": (one,)},
        {"first": one, "second": (None, None)},
        {"first": one[None], "second": (one, None)},
        {"first": one.double(), "second": (one, None)},
        {"first": one * torch.nan, "second": (one, None)},
    ):
        assert difference(got, want)
