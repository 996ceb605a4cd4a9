"""Real gloo ranks, forked from the process that holds the subjects, which split and call them on request."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

import fixed_rates
import torch.distributed as dist

import vlm_tp_patch

from .arithmetic import Arithmetic
from .compare import difference
from .subjects import Subject, one_line


@dataclass
class Reply:
    """What one rank found."""

    problem: str | None = None
    raised: bool = False  # or never answered
    refused: bool = False  # with a ValueError
    work: int = 0
    notes: str = ""


class Rank:
    """The requests that a rank serves."""

    def __init__(self, subjects: list[Subject]) -> None:
        self.subjects = {subject.name: subject for subject in subjects}
        self.model, self.calls = None, []

    def split(self, name: str, version: int, mode: str) -> Reply:
        """In place: a rank has its own copy of each model by the fork, and serves only one mode."""
        vlm_tp_patch.uninstall()  # forgets the notes on earlier towers
        vlm_tp_patch.install()
        unsplit, self.calls = self.subjects[name].models[version]
        self.model = vlm_tp_patch.parallelize(unsplit, mode=mode)
        return Reply()

    def call(self, number: int) -> Reply:
        """The first call of a form may include a trial, so the work is counted on a repeat. Both must be right."""
        call = self.calls[number]
        first = call.on(self.model)
        with Arithmetic() as arithmetic:
            repeat = call.on(self.model)
        problem = difference(first, call.expected) or difference(repeat, call.expected, "the repeat's output")
        return Reply(problem, work=arithmetic.products)

    def notes(self) -> Reply:
        records = vlm_tp_patch.status() if dist.get_rank() == 0 else []
        return Reply(notes=next((record.reason for record in records if record.name == "parallelize"), ""))


class Ranks:
    """`size` ranks. They start with the first request, and afresh after one that may have left them out of step."""

    def __init__(self, size: int, subjects: list[Subject], time_limit: float) -> None:
        self.size, self.subjects, self.time_limit = size, subjects, time_limit
        self.pipes: list = []
        self.cleanup = contextlib.ExitStack()

    def ask(self, request: str, *arguments) -> list[Reply]:
        """Each rank's reply. A rank that ends or stays silent has that as its problem."""
        if not self.pipes:
            self._start()
        for pipe in self.pipes:
            with contextlib.suppress(ConnectionError):  # the rank has ended, which reading will show
                pipe.send((request, arguments))
        replies, deadline = {}, time.monotonic() + self.time_limit
        while silent := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(silent, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                try:
                    replies[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    replies[pipe] = Reply("a rank's process ended", raised=True)
        return [replies.get(pipe, Reply("a rank hangs", raised=True)) for pipe in self.pipes]

    def close(self) -> None:
        self.cleanup.close()
        self.pipes = []

    def _start(self) -> None:
        fork = multiprocessing.get_context("fork")
        store = os.path.join(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
        for rank in range(self.size):
            ours, theirs = fork.Pipe()
            self.pipes.append(self.cleanup.enter_context(ours))
            process = fork.Process(target=self._serve, args=(rank, store, theirs))
            process.start()
            os.setpgid(process.pid, process.pid)
            self.cleanup.callback(_end_group, process)
            theirs.close()

    def _serve(self, rank: int, store: str, pipe) -> None:
        """A rank outlives its own errors: by ending it would free a peer that is stuck, and so hide a hang."""
        for parents_end in self.pipes:
            parents_end.close()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends a stuck rank whose parent was killed
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=self.size)
        fixed_rates.fix("free")
        server = Rank(self.subjects)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                request, arguments = pipe.recv()
                signal.alarm(int(2 * self.time_limit) + 1)
                try:
                    reply = getattr(server, request)(*arguments)
                except Exception as error:
                    reply = Reply(one_line(error), raised=True, refused=isinstance(error, ValueError))
                signal.alarm(0)
                pipe.send(reply)


def _end_group(process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
