"""`vlm-tp-patch verify` on native towers: stock's tokens, with the items run data-parallel."""

import json

import pytest
from support import COMMAND, run

from vlm_tp_patch.harness.cases import CASES

SLOW = {"own-qwen2.5-vl", "own-qwen2-audio", "own-internvl", "own-gemma3", "own-llava"}
NATIVE = [name for name, case in CASES.items() if case.is_native]


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in NATIVE]
)
def test_each_rank_encodes_its_shard(case):
    done = run(COMMAND, "verify", "--json", "--case", case, "--mode", "data", "--require-split")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    [row] = json.loads(done.stdout)["rows"]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == ("right", "right")
    exercised = row["exercised"]
    by_rank, sent = exercised["items_by_rank"], sum(exercised[kind] for kind in ("images", "videos", "audios"))
    assert len(by_rank) == 2 and sum(by_rank) == sent and max(by_rank) <= 0.7 * sent, exercised
