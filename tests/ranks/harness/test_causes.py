"""The cause of a failure is found in the output of real processes. Those with vLLM are in engine/."""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import traceback

import pytest

from vlm_tp_patch.harness import RunFailed, causes, process
from vlm_tp_patch.harness.ranks import on_ranks


def _chained():
    try:
        {}["a key"]
    except KeyError as error:
        raise ValueError("the config\nis incomplete") from error


def _failing_cleanup():
    try:
        raise MemoryError("no room")
    finally:
        [].pop()


def _bare():
    raise AssertionError


def _in_a_child():
    child = multiprocessing.get_context("fork").Process(target=_chained)
    child.start(), child.join()
    raise RuntimeError("Engine core initialization failed. See root cause above.")


def _refused_option():
    argparse.ArgumentParser("server").parse_args(["--api-kye", "hunter2", "--tokn=hunter2"])


def _after_harmless_errors(function):
    try:
        raise ImportError("an optional library")
    except ImportError:
        traceback.print_exc()
    print("kernel.c:1: error: a compiler's complaint", file=sys.stderr)
    logging.basicConfig(format="%(levelname)s 01-01 00:00:00 [file.py:1] %(message)s", level="INFO", force=True)
    logging.info("going on without it")
    function()


def failure_of(function, *args):
    with pytest.raises(RunFailed) as failure:
        process.call(function, *args, timeout=60)
    return failure.value


@pytest.mark.parametrize(
    "function, cause",
    [
        (_chained, "ValueError: the config is incomplete (caused by KeyError: 'a key')"),
        (_in_a_child, "ValueError: the config is incomplete (caused by KeyError: 'a key')"),
        (_failing_cleanup, "IndexError: pop from empty list (while handling MemoryError: no room)"),
        (_bare, f"AssertionError at `raise AssertionError` (test_causes.py:{_bare.__code__.co_firstlineno + 1})"),
        (_refused_option, "server: error: unrecognized arguments: --api-kye --tokn"),
    ],
)
def test_the_cause_is_found_with_and_without_what_was_raised(function, cause):
    failure = failure_of(_after_harmless_errors, function)
    assert causes.cause(failure) == causes.in_log(failure.log) == cause


def test_an_error_is_the_cause_though_a_worker_logs_on_while_its_process_shuts_down():
    worker = "(VllmWorkerProcess pid=7) INFO 01-01 00:00:00 selector.py:54] Using XFormers backend.\n"
    ending = "INFO 01-01 00:00:00 utils.py:136] Terminating local vLLM worker processes\n"
    assert causes.in_log(failure_of(_bare).log + worker + ending + worker).startswith("AssertionError")


def test_a_run_that_succeeds_has_no_cause():
    assert causes.in_log(process.call(_after_harmless_errors, int).log) == ""


def _killed():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_signal_or_an_exit_code_is_named():
    assert causes.cause(failure_of(_after_harmless_errors, _killed)).startswith("the process was killed by SIGKILL")
    assert causes.cause(failure_of(os._exit, 3)) == "the process exited with code 3"
    assert "rank 0: it died; its process was killed by SIGKILL" in causes.cause(failure_of(on_ranks, 1, _killed))


def test_a_refusal_is_found_among_interleaved_tracebacks():
    refusal = "Refusal: m does not start: TP=3 does not divide its 8 query heads. These TP sizes fit its counts: 1, 2."
    log = f"""(VllmWorker rank=0 pid=1) (VllmWorker rank=2 pid=3) ERROR 12-31 20:40:46 [executor.py:4]     raise it
ERROR 12-31 20:40:46 [executor.py:4] vlm_tp_patch.integration.padding.refusal.{refusal}
Traceback (most recent call last):
  File "core.py", line 1, in start
RuntimeError: Engine core initialization failed. See root cause above.
"""
    assert causes.in_log(log) == refusal
