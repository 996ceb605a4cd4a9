"""`vlm-tp-patch verify` with no arguments, on native towers: stock's tokens, with the items run data-parallel."""

import pytest
from test_cases import report_with, with_marks

from vlm_tp_patch.harness.cases import CASES

NATIVE = [name for name, case in CASES.items() if case.is_native]


@pytest.mark.parametrize("case", with_marks(NATIVE))
def test_each_rank_encodes_its_shard(case):
    [row] = [row for row in report_with(case)["rows"] if (row["case"], row["mode"]) == (case, "data")]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == ("right", "right")
    exercised = row["exercised"]
    assert exercised["why_undivided"] == ""
    by_rank, sent = exercised["items_by_rank"], sum(exercised[kind] for kind in ("images", "videos", "audios"))
    assert len(by_rank) == 2 and sum(by_rank) == sent and max(by_rank) <= 0.7 * sent, exercised
