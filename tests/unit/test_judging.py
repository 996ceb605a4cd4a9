"""How `verify` judges answers and files."""

import base64
import hashlib

import pytest

from vlm_tp_patch.harness import Answer, compare_logprobs, compare_tokens
from vlm_tp_patch.harness.verify import integrity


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
