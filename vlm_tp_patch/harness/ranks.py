"""Runs a function on several ranks, inside a process that `process.call` started."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .causes import ending
from .environment import gpu_count

RAISED = 70  # the exit code of a rank that has recorded its exception
PEER_PATIENCE = 60  # seconds for which a rank that is done stays connected


def on_ranks(size: int, function: Callable[..., Any], *args: Any, backend: str = "gloo") -> list[Any]:
    """Return each rank's `function(*args)`, run under torch.distributed. The first failure ends all, and is raised."""
    from torch.multiprocessing import ProcessExitedException, start_processes

    method = "spawn" if gpu_count() else "fork"  # CUDA does not survive a fork
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = start_processes(_rank, (size, backend, folder, function, args), size, join=False, start_method=method)
        with contextlib.suppress(ProcessExitedException):
            while not ranks.join():
                pass
        results = _results(folder, size)
        for rank, process in enumerate(ranks.processes):
            if not results[rank].exists() and process.exitcode not in (RAISED, -signal.SIGTERM):
                raise RuntimeError(f"rank {rank}: it died; its process {ending(process.exitcode)}")
        if (folder / "failures").exists():
            raise RuntimeError(pickle.loads((folder / "failures").read_bytes()))  # reads the first only
        if not all(result.exists() for result in results):
            raise RuntimeError("a rank was ended from outside")
        return [pickle.loads(result.read_bytes()) for result in results]


def _results(folder: Path, size: int) -> list[Path]:
    return [folder / f"result-{rank}" for rank in range(size)]


def _rank(rank: int, size: int, backend: str, folder: Path, function: Callable[..., Any], args: Any) -> None:
    import torch
    import torch.distributed as dist

    results = _results(folder, size)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, f"file://{folder}/store", world_size=size, rank=rank)
        results[rank].write_bytes(pickle.dumps(function(*args)))
    except BaseException as error:
        traceback.print_exc()
        # Its peers fail too once it has gone. The order in this file tells the cause from the effects.
        with open(folder / "failures", "ab") as failures:
            failures.write(pickle.dumps(f"rank {rank}: {type(error).__name__}: {error}"))
        os._exit(RAISED)
    deadline = time.monotonic() + PEER_PATIENCE
    while not all(result.exists() for result in results) and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)
