"""Runs a function on several ranks, inside a process that `process.call` started."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

from .environment import gpu_count


def on_ranks(size: int, function: Callable[..., Any], *args: Any, backend: str = "gloo") -> list[Any]:
    """Each rank's `function(*args)`, with torch.distributed set up. The first failure is raised."""
    context: Any = multiprocessing.get_context("spawn" if gpu_count() else "fork")  # CUDA does not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        pipes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            context.Process(
                target=_rank, args=(theirs, f"file://{folder}/store", backend, rank, size, function, args)
            ).start()
            theirs.close()
            pipes.append(ours)
        results: dict[int, Any] = {}
        while len(results) < size:
            for pipe in multiprocessing.connection.wait([p for i, p in enumerate(pipes) if i not in results]):
                rank = pipes.index(pipe)  # type: ignore[arg-type]
                try:
                    error, results[rank] = pickle.loads(pipes[rank].recv_bytes())
                except EOFError:
                    error = "it died"
                if error:
                    raise RuntimeError(f"rank {rank}: {error}")
    return [results[rank] for rank in range(size)]


def _rank(pipe: Any, address: str, backend: str, rank: int, size: int, function: Callable[..., Any], args: Any) -> None:
    import torch
    import torch.distributed as dist

    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, address, world_size=size, rank=rank)
        result = None, function(*args)
    except BaseException as error:
        traceback.print_exc()
        result = f"{type(error).__name__}: {error}", None  # type: ignore[assignment]
    pipe.send_bytes(pickle.dumps(result))
    pipe.poll(60)  # stay connected until the peers are done too
    os._exit(0)
