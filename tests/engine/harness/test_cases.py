"""`vlm-tp-patch verify` with no arguments: each fault shows on stock and is gone with the shim."""

import functools
import json
import sys
from xml.etree import ElementTree

import pytest
from support import COMMAND, output, run

from vlm_tp_patch.harness import environment
from vlm_tp_patch.harness.cases import CASES

pytestmark = pytest.mark.vllm("0.5.4", "0.9.2", "newest")

FAILS = ("crashes", "hangs")  # whether a rank's crash ends the engine is a race in old releases
# What stock does at TP=2, and a part of the reason.
STOCK = {
    "0.5.4": {
        "minicpm-v": ("right", ""),
        "chameleon": (FAILS, "AssertionError"),
        "chameleon-30b": (FAILS, "AssertionError"),
        "chameleon-1-kv-head": (FAILS, "AssertionError"),
        "chameleon-dtype": (FAILS, "AssertionError"),
        "medusa": ("hangs", ""),
        "medusa-token-map": ("hangs", ""),
    },
    "0.9.2": {
        "deepseek-vl2": ("right", ""),
        "minicpm-v": ("crashes", "has no attribute"),
        **dict.fromkeys(["llava-3-heads", "llava-onevision", "internvl", "pixtral"], ("crashes", "")),
        "chameleon": ("right", ""),
        "chameleon-30b": ("wrong", ""),
        "chameleon-1-kv-head": (FAILS, ""),
        "chameleon-dtype": ("wrong", ""),
        "medusa": (FAILS, ""),
        "medusa-token-map": (FAILS, ""),
        "own-llava": ("right", ""),
    },
    "0.36.0": {
        **dict.fromkeys(["deepseek-vl2", "openvla", "llava-onevision", "gemma3"], ("right", "")),
        "minicpm-v": ("crashes", "has no attribute"),
        **dict.fromkeys(["llava-3-heads", "internvl", "pixtral"], ("crashes", "")),
        **dict.fromkeys(["own-llava", "own-qwen2.5-vl", "own-qwen3-vl"], ("right", "")),
        **dict.fromkeys(["own-gemma3", "own-internvl", "own-qwen2-audio"], ("right", "")),
        **dict.fromkeys(["own-qwen3-vl-moe", "own-qwen3.5"], ("right", "")),
    },
}.get(environment.version("vllm"), {})
# Left to --slow and the release matrix, for the sake of time.
SLOW = {
    "0.5.4": ["chameleon-1-kv-head", "chameleon-dtype"],
    "0.9.2": [
        "chameleon",
        "medusa",
        "llava-onevision",
        "pixtral",
        "deepseek-vl2",
        "minicpm-v",
        "internvl",
        "own-llava",
    ],
    "0.36.0": ["llava-onevision", "gemma3", "own-llava", "own-qwen2.5-vl", "own-qwen3-vl-moe", "own-qwen3.5"],
}.get(environment.version("vllm"), [])
# The command, without the cases that are too slow for CI.
WITHOUT_SLOW = f"""
from vlm_tp_patch.cli.main import main
from vlm_tp_patch.harness.cases import CASES
for name in {SLOW}:
    del CASES[name]
raise SystemExit(main())
"""


@functools.cache
def default_run():
    """Run the command once for the session. Return its process, its JSON and its home folder."""
    home = environment.scratch() / "home"
    home.mkdir(exist_ok=True)
    env = {"HOME": home, "XDG_CACHE_HOME": None, "HF_HUB_OFFLINE": "1"}
    command = sys.executable, "-c", WITHOUT_SLOW
    done = run(*command, "verify", "--json", "--junit", home / "reports/junit.xml", env=env, timeout=850)
    return done, json.loads(done.stdout), home


@pytest.fixture(scope="module")
def result():
    return default_run()


@functools.cache
def report_with(case):
    return json.loads(output(COMMAND, "verify", "--case", case, "--json")) if case in SLOW else default_run()[1]


def with_marks(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]


@pytest.mark.parametrize("case", with_marks(STOCK))
def test_case(case):
    rows = [row for row in report_with(case)["rows"] if row["case"] == case]
    assert rows, report_with(case)["errors"]
    for row in rows:
        assert row["patched"]["verdict"] == "right", row["patched"]
        assert row["stock"]["verdict"] in STOCK[case][0] and STOCK[case][1] in row["stock"]["detail"], row["stock"]
        assert row["stock"]["weights_per_rank"] is None
        if CASES[case].is_native and environment.release() < (0, 19):
            assert row["patched"]["weights_per_rank"] is None
        elif row["mode"] != "auto":
            assert (row["patched"]["weights_per_rank"] < 1) == (row["mode"] == "weights")


def test_reports(result):
    done, report, home = result
    assert done.returncode == report["exit_code"] == 0 and report["changed_files"] == []
    assert {row["case"] for row in report["rows"]} == STOCK.keys() - SLOW and "patched" in done.stderr
    suite = ElementTree.parse(home / "reports/junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == (str(len(report["rows"]) + 1), "0")
    assert report["fails_at_tp_1"] == [] and set(report["not_applicable"]) == set(CASES) - set(STOCK)
    assert list(home.glob(".*/vllm")) == []  # the user's caches are left alone


def test_the_list_names_the_cases_that_run_by_default():
    cases = json.loads(output(COMMAND, "verify", "--list", "--json"))["cases"]
    assert {case["name"] for case in cases if case["applies"] and case["by_default"]} == set(STOCK)


def test_checkpoints_are_built_once_for_the_whole_run(result):
    assert all((environment.checkpoints() / case).is_dir() for case in STOCK.keys() - SLOW)
