"""Every tower of the sweep, through its command."""

import sys

import pytest
from support import ROOT, run
from sweep import table
from sweep.verdicts import SHARED

TIME_LIMIT = 3600


@pytest.mark.timeout(TIME_LIMIT + 60)
def test_no_tower_is_wrong_and_most_are_shared(tmp_path):
    saved = tmp_path / "sweep.json"
    done = run(sys.executable, ROOT / "scripts/sweep.py", "--json", saved, timeout=TIME_LIMIT)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    results = table.load(saved)
    for library in ("timm", "transformers"):
        tried = [result.outcomes for result in results if result.library == library and result.outcomes]
        assert len(tried) >= 100
        assert sum(outcomes["data"].verdict == SHARED for outcomes in tried) > 0.75 * len(tried)
        assert sum(outcomes["weights"].verdict == SHARED for outcomes in tried) > 0.25 * len(tried)
