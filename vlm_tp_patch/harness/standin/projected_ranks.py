"""Starts a TP server on one device: the first worker is real, and the others only read the engine's messages.

vLLM's executor, its processes and its MessageQueue stay as they are, so sending pixels to every worker costs what it
would. VLM_TP_HARNESS_PROJECTED names a file in which the workers count the messages that they have read.
"""

import mmap
import os
import time
from types import SimpleNamespace
from typing import Any

import wrapt

OTHER_SPLITS = ("pipeline", "data", "decode_context", "prefill_context")


def _configure(original: Any, config: Any, args: Any, kwargs: Any) -> Any:
    parallel = config.parallel_config
    if parallel.enable_expert_parallel or any(getattr(parallel, f"{kind}_parallel_size") > 1 for kind in OTHER_SPLITS):
        raise ValueError("only tensor parallelism can be projected")
    config.compilation_config.pass_config.fuse_allreduce_rms = False  # its kernel needs real peers
    parallel.numa_bind = False  # it would look for each worker's GPU
    return original(*args, **kwargs)


def _join_alone(worker_module: Any) -> None:
    """Have a worker create its process groups for one rank, and then give the TP group its pretended peers."""
    from vlm_tp_patch.patching.edits import Edits

    def join(original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        from vlm_tp_patch.harness.bench.first_rank import pretend_peers
        from vlm_tp_patch.harness.bench.projection import SpinningGroup

        with Edits() as edits:
            edits.set(config.parallel_config, "world_size", 1)
            edits.set(config.parallel_config, "tensor_parallel_size", 1)
            original(config, *args, **kwargs)
        pretend_peers(SpinningGroup(config.parallel_config.tensor_parallel_size), Edits())

    Edits().wrap(worker_module, "init_worker_distributed_environment", join)


def _construct(original: Any, process: Any, args: Any, kwargs: Any) -> None:
    rank, config = kwargs["rank"], kwargs["vllm_config"]
    if rank:
        process.rank, process.worker = rank, SimpleNamespace(rank=rank, shutdown=lambda: None)
        process._init_message_queues(kwargs["input_shm_handle"], config)
    else:
        original(*args, **kwargs)
    _count_messages(process.rpc_broadcast_mq, rank, config.parallel_config.world_size)


def _count_messages(queue: Any, rank: int, size: int) -> None:
    """Have the first rank get each message only once all have it, since a step is as late as its last rank."""
    with open(os.environ["VLM_TP_HARNESS_PROJECTED"], "r+b") as file:
        file.truncate(8 * size)
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    read = queue.dequeue

    def dequeue(*args: Any, **kwargs: Any) -> Any:
        message = read(*args, **kwargs)
        counts[rank] += 1
        while not rank and min(counts) < counts[0] and not getattr(queue, "shutting_down", False):
            time.sleep(0)
        return message

    queue.dequeue = dequeue


def _serve(original: Any, process: Any, args: Any, kwargs: Any) -> Any:
    while process.rank:
        process.rpc_broadcast_mq.dequeue(indefinite=True)
    return original(*args, **kwargs)


def _hear_only_the_first(original: Any, executor: Any, args: Any, kwargs: Any) -> None:
    del executor.response_mqs[1:]
    original(*args, **kwargs)


def _wrap(home: str, name: str, wrapper: Any) -> None:
    wrapt.register_post_import_hook(lambda module: wrapt.wrap_function_wrapper(module, name, wrapper), home)


_wrap("vllm.config.vllm", "VllmConfig.__post_init__", _configure)
wrapt.register_post_import_hook(_join_alone, "vllm.v1.worker.gpu_worker")
_wrap("vllm.v1.executor.multiproc_executor", "WorkerProc.__init__", _construct)
_wrap("vllm.v1.executor.multiproc_executor", "WorkerProc.worker_busy_loop", _serve)
_wrap("vllm.v1.executor.multiproc_executor", "MultiprocExecutor._post_init_executor", _hear_only_the_first)
