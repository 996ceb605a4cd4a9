"""The harness's processes and ranks, which need torch but no vLLM."""

import json
import os
import sys
import time

import pytest
import torch.distributed as dist
from support import COMMAND, output

from vlm_tp_patch.harness import RunFailed, process
from vlm_tp_patch.harness.ranks import on_ranks


def _wait_for_ever():
    dist.barrier() if dist.get_rank() else time.sleep(1000)


def test_a_hang_is_reported_with_every_ranks_stack_and_leaves_no_process():
    with pytest.raises(RunFailed, match="no result within 4 s") as failure:
        process.call(on_ranks, 2, _wait_for_ever, timeout=4)
    stacks = failure.value.log.split("--- stack of process ")[1:]
    assert failure.value.hung and sum("_wait_for_ever" in stack for stack in stacks) == 2
    assert process.members(int(stacks[0].split()[0])) == []


def _leave_the_others_waiting(how):
    if dist.get_rank() == 1:
        os._exit(0) if how == "exit" else {}["a key"]
    dist.barrier()


@pytest.mark.parametrize("how, message", [("raise", "rank 1: KeyError: 'a key'"), ("exit", "rank 1: it died")])
def test_the_rank_that_failed_first_is_named(how, message):
    with pytest.raises(RunFailed, match=message):
        process.call(on_ranks, 3, _leave_the_others_waiting, how, timeout=60)


def _write_a_line_in_two_parts():
    for stream in sys.stdout, sys.stderr:
        stream.write("(Worker pid=1) ")
        os.write(stream.fileno(), b"another process's line\n")
        stream.write("its own line\n")


def test_a_workers_name_stays_with_its_line_in_the_log():
    lines = process.call(_write_a_line_in_two_parts).log.splitlines()
    assert lines[-4:] == ["another process's line", "(Worker pid=1) its own line"] * 2


@pytest.mark.thorough
def test_bench_measures_cpu_ranks():
    report = json.loads(output(COMMAND, "bench", "--model", "test_vit", "--tp", "2", "--json"))
    assert [(row["mode"], row["basis"]) for row in report["rows"]] == [("auto", "measured"), ("weights", "measured")]
    assert all(row["speedup"] == row["stock"]["ms"] / row["patched"]["ms"] for row in report["rows"])
