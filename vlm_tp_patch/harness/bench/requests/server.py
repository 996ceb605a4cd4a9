"""Runs one side as `vllm serve`, on loopback and in a process group of its own."""

from __future__ import annotations

import importlib
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .... import settings
from ....patching.modules import source_path
from ....preprocess import cores
from ... import causes, environment, process, serving, vllm_serve
from . import stages
from .session import Session
from .sides import Side

MODEL_NAME, START_TIMEOUT = "bench", 3600
STATS_INTERVAL = 0.4  # seconds, after which a server asks its engine for the shim's counts
DEFAULT_METRICS_LAG = 11  # seconds, since vLLM's own interval is 10
PROJECTED = "VLM_TP_HARNESS_PROJECTED"  # the file of `standin/projected_ranks.py`


class Deployment(NamedTuple):
    """What all sides share."""

    model: str
    tp: int
    words: Sequence[str]
    is_projected: bool = False  # only the first rank is real

    def words_of(self, side: Side) -> list[str]:
        words = [*([] if environment.gpu_count() else ["--dtype=float32"]), *self.words, *side.words]
        words += ["--distributed-executor-backend=mp"] * self.is_projected  # vLLM counts the GPUs only to choose one
        return [word for word in words if word.replace("_", "-") != "--disable-log-stats"]  # the stages need them


class DidNotStart(Exception):
    """Its text is the cause."""


class Server:
    def __init__(self, running: process.Running, client: serving.Client, stage_file: Path) -> None:
        self.running, self.client, self.stage_file = running, client, stage_file

    def session(self) -> tuple[Session, float]:
        """Wait for the server. Return a session with it, and its start-up time in seconds. Raises DidNotStart."""
        if not self.client.wait_for(self.running.is_alive, START_TIMEOUT):
            raise DidNotStart(self.failure() or f"no answer within {START_TIMEOUT} s")
        seconds = time.monotonic() - self.running.start
        return Session(self.client, MODEL_NAME, self.stage_file, _metrics_lag()), seconds

    def failure(self) -> str:
        """Return why the server has ended, or "" if it has not."""
        if self.running.is_alive():
            return ""
        try:
            return causes.in_log(self.running.finish().log) or "the server has shut down"
        except process.RunFailed as failure:
            return causes.cause(failure)


def _metrics_lag() -> float:
    can_set_the_interval = "VLLM_LOG_STATS_INTERVAL" in Path(source_path("vllm.envs") or os.devnull).read_text("utf-8")
    return 2 * STATS_INTERVAL + 0.2 if can_set_the_interval else DEFAULT_METRICS_LAG


@contextmanager
def started(deployment: Deployment, side: Side) -> Iterator[Server]:
    client = serving.Client(api_key=secrets.token_hex(16))
    # These come last, so that they replace what a production command line has.
    ours = [*client.server_options, f"--served-model-name={MODEL_NAME}", f"--api-key={client.api_key}"]
    ours += ["--ssl-keyfile=", "--ssl-certfile=", *(["--uds="] if environment.release() >= (0, 11) else [])]
    words = [f"--tensor-parallel-size={deployment.tp}", *deployment.words_of(side), *ours]
    with variables(deployment, side) as env:
        with process.started(_serve, deployment.model, words, env=env, on_gpu=environment.gpu_count() > 0) as running:
            yield Server(running, client, Path(env[stages.VARIABLE]))


@contextmanager
def variables(deployment: Deployment, side: Side) -> Iterator[Mapping[str, str]]:
    """Yield a side's variables. It has its own compile caches, so that its first start is as cold as the others'."""
    caches = {name: str(environment.scratch() / side.name / name.lower()) for name in environment.CACHES}
    env = {**caches, environment.RECORDS: "", "VLLM_LOG_STATS_INTERVAL": str(STATS_INTERVAL)}
    if not environment.gpu_count() and not settings.is_set(settings.THREADS):  # the stand-in sets OMP_NUM_THREADS=1
        env[settings.THREADS] = str(cores.spare(deployment.tp + (deployment.tp > 1), 1))
    names = [stages.VARIABLE, *[PROJECTED] * deployment.is_projected]
    with tempfile.TemporaryDirectory(dir=environment.scratch()) as folder:
        for name in names:
            Path(folder, name).touch()
        yield {**env, **side.env, **{name: os.path.join(folder, name) for name in names}}


def call(*job: Any, env: Mapping[str, str] | None = None) -> Any:
    """Return a function's result from a process that can run vLLM, or raise ValueError with the cause."""
    return process.value_of(*job, env=env, timeout=2 * START_TIMEOUT, on_gpu=environment.gpu_count() > 0)


def prepare_process() -> None:
    """Make up for the fork server, which has started Python and may have imported torch without a side's variables."""
    importlib.import_module("...standin.stage_times", __package__)
    if PROJECTED in os.environ:
        importlib.import_module("...standin.projected_ranks", __package__)
    if "torch" in sys.modules and "OMP_NUM_THREADS" in os.environ:
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _serve(model: str, words: Sequence[str]) -> None:
    prepare_process()
    vllm_serve.serve(model, words)
