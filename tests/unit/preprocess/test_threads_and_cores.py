"""The threads that prepare images, and how many cores they may take."""

import os
import threading
import time

import pytest

from vlm_tp_patch.preprocess import cores, threads
from vlm_tp_patch.preprocess.threads import Threads

pytestmark = [pytest.mark.old_timm, pytest.mark.old_transformers]


@pytest.mark.parametrize("worked, rests", [(1.0, True), (1.8, False)])
def test_crowding_goes_by_the_overlap(worked, rests):
    crowding = threads.Crowding()
    crowding.add(worked, elapsed=1.0)
    assert bool(crowding) == rests


def meet(own):
    """Returns only if all threads hold a part at once."""
    barrier, parts = threading.Barrier(own.count, timeout=60), []
    own.divide(10, own.count, lambda part: (barrier.wait(), parts.extend(range(10)[part])))
    return sorted(parts) == list(range(10))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parts_run_side_by_side_also_after_a_fork():
    own = Threads(4)
    assert meet(own)
    child = os.fork()
    if child == 0:
        try:
            os._exit(not meet(own))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_part_is_awaited_when_no_more_threads_can_start(monkeypatch):
    own, free, running, ended = Threads(3), threading.Event(), threading.Event(), []
    caller = threading.current_thread()
    own._pool().submit(free.wait, 60)

    def refuse(thread):
        free.set()
        assert running.wait(60)  # the pool's one thread has taken what was meant for this one
        raise RuntimeError("can't start new thread")

    def work(part):
        running.set()
        time.sleep(0 if threading.current_thread() is caller else 0.2)
        ended.append(part.start)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for _ in range(2):
        ended.clear()
        own.divide(3, 3, work)
        assert sorted(ended) == [0, 1, 2]


def test_a_helpers_error_reaches_the_caller_after_all_parts_have_ended():
    barrier, ended, caller = threading.Barrier(3, timeout=60), [], threading.current_thread()

    def work(part):
        if barrier.wait() is not None and threading.current_thread() is not caller:
            time.sleep(0.05)
            ended.append(part)
            raise MemoryError

    with pytest.raises(MemoryError):
        Threads(3).divide(3, 3, work)
    assert len(ended) == 2


@pytest.mark.parametrize(
    "files, wanted",
    [
        ({}, 64),
        ({"self": "0::/", "cpu.max": "max 100000"}, 64),
        ({"self": "0::/pod/box", "pod/box/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ({"self": "0::/", "cpu.max": "50000 100000"}, 1),
        (
            {
                "self": "4:cpu,cpuacct:/docker/a\n3:cpuset:/",
                "cpu/cpu.cfs_quota_us": "400000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ({"self": "4:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quotas(files, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in files.items():
        path = tmp_path / ("proc/self/cgroup" if name == "self" else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cores.usable(tmp_path) == wanted


@pytest.mark.parametrize(
    "usable, engine, servers, wanted", [(1, 1, 1, 1), (2, 1, 1, 2), (16, 9, 1, 7), (16, 5, 3, 3), (96, 9, 1, 8)]
)
def test_the_engine_keeps_its_cores(usable, engine, servers, wanted, monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: usable)
    assert cores.spare(engine, servers) == wanted
