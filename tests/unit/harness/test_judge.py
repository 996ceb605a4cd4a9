"""How `verify` judges answers and files."""

import base64
import hashlib
import runpy
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import ROOT

from vlm_tp_patch.harness import Answer, RunFailed, compare_logprobs, compare_tokens
from vlm_tp_patch.harness.answers import Pooled
from vlm_tp_patch.harness.process import Finished
from vlm_tp_patch.harness.runners import EngineStarted
from vlm_tp_patch.harness.verify import integrity, judge, junit, report
from vlm_tp_patch.harness.verify.comparison import CannotRun, Comparison, NotApplicable, Runs
from vlm_tp_patch.telemetry.records import CallRecord, GaveUp, TowerPlan


def test_changed_and_missing_files_are_found(tmp_path, monkeypatch):
    digest = base64.urlsafe_b64encode(hashlib.sha256(b"same").digest()).decode().rstrip("=")
    for folder in ("pkg", "pkg-1.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pkg-1.dist-info/METADATA").write_text("Name: pkg\nVersion: 1\n")
    (tmp_path / "pkg-1.dist-info/RECORD").write_text("".join(f"pkg/{n}.py,sha256={digest},4\n" for n in "abc"))
    (tmp_path / "pkg/a.py").write_text("same")
    (tmp_path / "pkg/b.py").write_text("edited")
    monkeypatch.syspath_prepend(tmp_path)
    assert integrity.changed_files("pkg") == ["pkg/b.py", "pkg/c.py"]


def test_a_near_tie_is_forgiven_only_when_asked_and_only_if_both_sides_see_it():
    wanted = [Answer([1, 2, 3], "", [{1: -0.1}, {2: -1.0, 7: -1.05}, {3: -0.1}])]
    close = [Answer([1, 7, 9], "", [{1: -0.1}, {7: -1.0, 2: -1.02}, {9: -0.1}])]
    sure = [Answer([1, 7, 9], "", [{1: -0.1}, {7: -0.1, 2: -4.0}, {9: -0.1}])]
    compare_tokens(wanted, close, near_tie=0.1)
    for actual, near_tie in (close, 0), (sure, 0.1):
        with pytest.raises(AssertionError, match="prompt 0, token 1: expected 2, got 7"):
            compare_tokens(wanted, actual, near_tie)
    with pytest.raises(AssertionError, match="logprobs differ"):
        compare_logprobs([Answer([1], "", [{1: -0.1}])], [Answer([1], "", [{1: float("nan")}])])


def finished(token, records=()):
    return Finished([Answer([token], "", [{token: -0.1}])], "", 1.0, records)


def rows_of(patched, stock, stock_at_tp_1=None):
    comparison = Comparison("a model", lambda size: (), None, 2, 60, ("auto",), needs_stock=True)
    return comparison.judge(Runs(finished(1).value, {"auto": patched}, stock, stock_at_tp_1))


def test_runs_are_judged_without_running_anything():
    [row] = rows_of(finished(1), RunFailed("no result", "", hung=True))
    assert (row.holds, row.stock.verdict, row.reference) == (True, "hangs", "stock TP=1")
    [row] = rows_of(finished(2), finished(1))
    assert (row.holds, row.patched.verdict, row.stock.verdict) == (False, "wrong", "right")


def test_a_split_is_read_from_records():
    comparison = Comparison("a model", lambda size: (), None, 2, 60, ("data", "weights"), has_tower=True)
    plan = TowerPlan("a patch", "vision", "weights", 2, 60, 100, ("mlp",), {}, 0)
    patched = {"data": finished(1), "weights": finished(1, [plan, plan])}
    unsplit, split = comparison.judge(Runs(finished(1).value, patched, finished(1), None))
    assert "not split" in unsplit.patched.detail and split.holds and split.patched.weights_per_rank == 0.6


def test_a_crash_is_excused_only_if_stock_has_the_same_at_tp_1():
    crash = RunFailed("KeyError: 'a'", "")
    with pytest.raises(NotApplicable):
        rows_of(crash, crash, crash)
    printed = RunFailed("AttributeError: no 'a'. Did you mean: 'b'?", "")  # as read from a worker's traceback
    with pytest.raises(NotApplicable):
        rows_of(printed, printed, RunFailed("AttributeError: no 'a'", ""))
    assert not rows_of(RunFailed("KeyError: 'b'", ""), crash, crash)[0].holds


def users_rows(patched, stock, alone=None, **options):
    comparison = Comparison(
        "a model", lambda size: (), None, 2, 60, ("auto",), needs_stock=True, is_users=True, **options
    )
    return comparison.judge(Runs(finished(1).value, {"auto": patched}, stock, alone))


def test_a_users_model_that_nothing_can_run_is_no_regression(monkeypatch):
    monkeypatch.setattr(Comparison, "on_gpu", False)
    kernel = RunFailed("AttributeError: '_OpNamespace' '_C' object has no attribute 'scan'", "")
    odd, other = RunFailed("AssertionError: 9 is not divisible by 2", ""), RunFailed("KeyError: 'b'", "")
    for runs, cause in [
        ((other, other, other), "stock fails on it at TP=1 too: KeyError"),
        ((kernel, odd, other), "needs a kernel that the CPU stand-in lacks"),
        ((odd, odd, finished(1)), "TP=2 works neither as stock nor with the shim: AssertionError"),
    ]:
        with pytest.raises(CannotRun, match=cause):
            users_rows(*runs)
    assert not users_rows(other, odd, finished(1))[0].holds


def test_only_calls_for_the_prompts_count_as_split():
    plan = TowerPlan("a patch", "vision", "data", 2, 100, 100, (), {}, 0)
    split, unsplit = CallRecord("vision", "forward", "items", 2, 1, ""), CallRecord("", "", "none", 1, 1, "it is small")
    start, broken = [plan, split, split, EngineStarted()], GaveUp("a patch", "failed", "no room")
    for records, calls, why in [
        ([*start, split, split], {"items": 1}, ""),
        ([*start, unsplit, unsplit], {"none": 1}, "it is small"),
        ([broken], {}, "no patch split a tower"),
    ]:
        [row] = users_rows(finished(1, records), finished(1), images=1)
        assert row.holds and row.exercised.calls == calls and row.exercised.why_unsplit.startswith(why)
        assert users_rows(finished(1, records), finished(1), images=1, require_split=True)[0].holds == (not why)
    assert "a patch (failed: no room)" in report.verify_text([row], True, verbose=True)
    assert "a patch was skipped (failed: no room)" in report.verify_text([row], True)
    assert all("No call was split" in report.verify_text([row], True, verbose) for verbose in (False, True))


def test_the_report_is_the_table_and_the_failures_unless_it_is_verbose():
    rows = [*rows_of(finished(1), finished(2)), *rows_of(finished(2), finished(2))]
    assert report.verify_text(rows[:1]).splitlines()[2:] == ["", "a model, stock: prompt 0, token 0: expected 1, got 2"]
    brief, verbose = report.verify_text(rows), report.verify_text(rows, verbose=True)
    assert all("REGRESSION in a model" in text and "actual top logprobs" in text for text in (brief, verbose))
    assert "engine arguments" in verbose and "engine arguments" not in brief


def test_junit_stays_xml_whatever_a_file_is_called(tmp_path):
    junit.JUnitFile(tmp_path / "report.xml").write([], ["video <a>&\x1b\udcff.mp4 is empty"], None)
    assert ElementTree.parse(tmp_path / "report.xml").find("*/error").get("message") == "video <a>&.mp4 is empty"


def pooled(values, dtype="float32"):
    return [Pooled("embed", dtype, np.array(each, float)) for each in values]


@pytest.mark.parametrize(
    "actual, detail",
    [
        (pooled([[1, 0], [0, 1 + 5e-6]]), ""),
        (pooled([[1, 0], [0, 1 + 5e-5]]), "outputs differ by 3.5e-05, more than 1e-05; most for prompt 1"),
        (pooled([[0, 1], [1, 0]]), "outputs differ by 1.4"),
        (pooled([[1, 0], [0, np.nan]]), "outputs differ by inf"),
        (pooled([[1, 0]]), "expected 2 outputs, got 1"),
        (pooled([[1, 0], [1]]), "prompt 1: expected embed [2] in float32, got embed [1]"),
        (pooled([[1, 0], [0, 1]], "float16"), "prompt 0: expected embed [2] in float32, got embed [2] in float16"),
    ],
)
def test_pooled_outputs_need_the_same_values_order_shape_and_type(actual, detail):
    outcome = judge.pooled(pooled([[1, 0], [0, 1]]), actual, judge.FLOAT32_ON_CPU)
    assert outcome.verdict == ("wrong" if detail else "right") and outcome.detail.startswith(detail)


def test_in_half_precision_stocks_own_error_sets_the_limit():
    def verdict(size, own, errors):
        stock, actual = (pooled([[1 + error] * size for error in side]) for side in (own, errors))
        return judge.pooled(stock, actual, judge.HALF_PRECISION, pooled([[1] * size] * 2)).verdict

    assert [verdict(64, (0.01, 0.01), (error, error)) for error in (-0.014, 0.016)] == ["right", "wrong"]
    assert [verdict(size, (0, 0.01), (0.014, 0.014)) for size in (1, 64)] == ["right", "wrong"]
    assert verdict(1, (0, 0.01), (0.016, 0.016)) == "wrong"


def test_a_pooling_model_that_can_not_run_in_float32_gets_a_fixed_tolerance():
    options = {"half_precision": True, "is_pooling": True}
    comparison = Comparison("a model", lambda size: (), None, 2, 60, ("auto",), **options)
    near, far = (Finished(pooled([[value]]), "", 1.0) for value in (1.04, 1.06))
    [row] = comparison.judge(Runs(pooled([[1]]), {"auto": near}, far, None))
    assert (row.reference, row.patched.verdict, row.stock.verdict) == ("stock TP=1", "right", "wrong")


def test_json_and_junit_keep_their_public_names(tmp_path):
    [row] = users_rows(finished(1), finished(1), require_split=True)
    record = report.verify_json(row)
    assert (record["patched"]["verdict"], record["exercised"]["why_undivided"]) == ("undivided", "no image was sent")
    junit.JUnitFile(tmp_path / "report.xml").write([row], [], None)
    names = [found.get("name") for found in ElementTree.parse(tmp_path / "report.xml").iter("property")]
    assert names == ["images sent", "calls divided", "calls run whole", "patches skipped", "engine arguments", "stock"]


def test_equal_tokens_are_shown_as_equal_text():
    reference, actual = ([Answer([1], text, [{1: -0.1}])] for text in ("A cat", " A cat"))
    assert judge.answers(reference, actual, judge.FLOAT32_ON_CPU, False).answers == ["A cat"]


def test_a_nan_on_any_rank_is_wrong():
    assert judge.features(torch.ones(2), [torch.ones(2), torch.tensor([1, torch.nan])]).verdict == "wrong"


def test_the_matrix_reads_fields_and_claims_only_what_ran(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    matrix = runpy.run_path(str(ROOT / "scripts/matrix.py"))
    verify = {"rows": [{"case": "ran", "patches": [], "holds": True, "level": "engine"}], "fails_at_tp_1": ["fails"]}
    verify["not_applicable"] = {"fails": "it fails alone too", "absent": "nothing to run, even at TP=1"}
    status = {"patches": [{"name": name, "state": "applied"} for name in ("processes", "rank-check")]}
    found = {"verify": verify, "status": status}
    assert [matrix["case_cell"](found, name) for name in ("fails", "absent")] == ["fails at TP=1", "-"]
    assert [matrix["patch_cell"](found, name) for name in ("processes", "rank-check")] == ["not run", "engine"]
