"""The environment of the processes that the harness starts."""

from __future__ import annotations

import atexit
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..patching.modules import release, version

BOOT = Path(__file__).parent / "standin"
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "VLM_TP_HARNESS_TINY": "{}",
}
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)  # of a variable, as in a shell
CHECKPOINTS = "VLM_TP_HARNESS_CHECKPOINTS"
RECORDS = "VLM_TP_HARNESS_RECORDS"  # a file; set it to "" where writing to it would disturb a timing
LONGEST_TEMPORARY_PATH = 50  # vLLM's sockets go below it, and their paths may have 107 bytes
CACHES = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "OUTLINES_CACHE_DIR")


@functools.cache
def scratch() -> Path:
    """Return a folder that lasts as long as this process. The user's own caches are never written to."""
    is_short = len(tempfile.gettempdir()) <= LONGEST_TEMPORARY_PATH
    folder = Path(tempfile.mkdtemp(prefix="vlmtp-", dir=None if is_short else "/tmp"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def checkpoints() -> Path:
    """Return the folder of tiny checkpoints. Processes that are given the same CHECKPOINTS build each only once."""
    shared = os.environ.get(CHECKPOINTS)
    return Path(shared, f"vllm-{version('vllm')}") if shared else scratch() / "checkpoints"


@functools.cache
def gpu_count() -> int:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return 0
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"]
    return int(subprocess.run(ask, capture_output=True, text=True).stdout.strip() or 0)


def variables(on_gpu: bool = False) -> dict[str, str]:
    env = {**os.environ, **booting(), **{name: str(scratch() / name.lower()) for name in CACHES}}
    env.update(TMPDIR=str(scratch()), VLLM_RPC_BASE_PATH=str(scratch()))
    env.pop("VLLM_LOGGING_CONFIG_PATH", None)  # the cause of a crash is read from the output
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, importing vLLM takes three times as long
    return env if on_gpu else {**env, **on_the_stand_in()}


def booting() -> dict[str, str]:
    """Return the variables that make a new Python run the harness's sitecustomize, and keep vLLM on loopback."""
    return {**QUIET, "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))}


def on_the_stand_in() -> dict[str, str]:
    env = {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    env.update(VLLM_WORKER_MULTIPROC_METHOD="fork", VLLM_CPU_KVCACHE_SPACE="1")
    env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind" if release() >= (0, 12) else "|".join(["all"] * 16)
    if version("vllm"):
        env["VLM_TP_HARNESS_CPU"] = "1"
    return env
