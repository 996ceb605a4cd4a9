"""The README's first command, in the environment that is already installed."""

import sys

import pytest
from support import run

MAIN = "import first_run, pathlib, sys; sys.exit(first_run.main(pathlib.Path(sys.executable), sys.argv[1:]))"


def first_run(env=None):
    done = run(sys.executable, "-c", MAIN, "--case", "llava-3-heads", "--mode", "data", env=env, timeout=850)
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    case, _, verdict, _ = lines[-4:]
    assert (case, verdict) == ("stock crashes, patched right: llava-3-heads", "1 of 1 patched runs are right.")
    return "\n".join(lines)


@pytest.mark.slow
def test_smolvlm_sees_the_cat_where_stock_does_not_start():
    stock, patched = first_run().splitlines()[3:5]
    assert stock.startswith("stock crashes") and "attention heads (9)" in stock
    assert patched.startswith("patched right") and "cat" in patched.lower()


@pytest.mark.slow
def test_without_the_hub_it_says_so_and_runs_the_cases(tmp_path):
    printed = first_run({"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": "1"})
    assert "could not be downloaded, so only the built-in cases ran" in printed
