"""`vlm-tp-patch verify` with no arguments, on native towers: stock's tokens, with the items run data-parallel."""

import json

import pytest
from support import COMMAND, output
from test_cases import SLOW, default_run

from vlm_tp_patch.harness.cases import CASES

NATIVE = [name for name, case in CASES.items() if case.is_native and name not in SLOW]


@pytest.mark.parametrize("case", [*NATIVE, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_each_rank_encodes_its_shard(case):
    report = json.loads(output(COMMAND, "verify", "--case", case, "--json")) if case in SLOW else default_run()[1]
    [row] = [row for row in report["rows"] if (row["case"], row["mode"]) == (case, "data")]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == ("right", "right")
    exercised = row["exercised"]
    assert exercised["why_undivided"] == ""
    by_rank, sent = exercised["items_by_rank"], sum(exercised[kind] for kind in ("images", "videos", "audios"))
    assert len(by_rank) == 2 and sum(by_rank) == sent and max(by_rank) <= 0.7 * sent, exercised
