"""The log and the metrics' counts, without vLLM."""

import sys

from support import run

from vlm_tp_patch.telemetry.counters import METRICS, Counters
from vlm_tp_patch.telemetry.records import FIRST_CALL, ONE_ITEM, CallRecord, Fallback, GaveUp

SAY = "from vlm_tp_patch.telemetry.log import log; log().info('quiet'); log().error('loud')"


def test_the_log_follows_vllms_level_before_vllm_is_there():
    assert run(sys.executable, "-c", SAY).stderr == "INFO [vlm_tp_patch] quiet\nERROR [vlm_tp_patch] loud\n"
    assert run(sys.executable, "-c", SAY, env={"VLLM_LOGGING_LEVEL": "error"}).stderr == "ERROR [vlm_tp_patch] loud\n"


def test_a_users_handler_gets_each_line_once():
    for name in "vlm_tp_patch", "":
        own = f"import logging, sys; logging.getLogger({name!r}).addHandler(logging.StreamHandler(sys.stdout)); "
        done = run(sys.executable, "-c", own + SAY)
        assert (done.stdout, done.stderr) == ("quiet\nloud\n", "")


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name():
    code = "import vlm_tp_patch; vlm_tp_patch.install()"
    [line] = run(sys.executable, "-c", code, env={"VLM_TP_PATCH_MOD": "weights"}).stderr.splitlines()
    assert "VLM_TP_PATCH_MOD is not" in line and line.endswith("Did you mean VLM_TP_PATCH_MODE?")


def test_labels_hold_no_text_of_a_record_and_each_count_is_handed_over_once():
    tally = Counters()
    for number in range(100):
        tally.add(CallRecord(f"tower {number}", "forward", "none", 1, 1, f"KeyError: secret {number}"))
        tally.add(Fallback("a patch", "tower", f"method{number} runs unsplit", f"secret {number}"))
    tally.add(CallRecord("tower", "forward", "none", 1, 1, ONE_ITEM))
    tally.add(CallRecord("tower", "forward", "none", 2, 2, FIRST_CALL))
    tally.add(GaveUp("a patch", "failed", "secret"))
    counts = tally.take()
    assert sorted(counts) == [
        ("encoder_calls", ("none",), 102),
        ("encoder_items", ("none",), 103),
        ("fallbacks", ("patch_failed",), 1),
        ("fallbacks", ("runs_whole",), 100),
        ("undivided_calls", ("fallback",), 100),
        ("undivided_calls", ("first_call",), 1),
        ("undivided_calls", ("one_item",), 1),
    ]
    assert all(len(labels) == len(METRICS[name][0]) for name, labels, _ in counts) and tally.take() == []
