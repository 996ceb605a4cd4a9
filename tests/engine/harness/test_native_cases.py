"""`vlm-tp-patch verify` on vLLM's own towers: stock's tokens, with the items shared."""

import json

import pytest
from support import COMMAND, run

from vlm_tp_patch.harness.cases import CASES

SLOW = {"own-qwen2.5-vl", "own-qwen2-audio", "own-internvl", "own-gemma3", "own-llava"}
OWN = [name for name, case in CASES.items() if case.is_vllms_own]


@pytest.mark.parametrize("case", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in OWN])
def test_each_rank_encodes_its_share(case):
    done = run(COMMAND, "verify", "--json", "--case", case, "--mode", "data", "--require-split")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    [row] = json.loads(done.stdout)["rows"]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == ("right", "right")
    exercised = row["exercised"]
    shares, sent = exercised["items_by_rank"], sum(exercised[kind] for kind in ("images", "videos", "audios"))
    assert len(shares) == 2 and sum(shares) == sent and max(shares) <= 0.7 * sent, exercised
