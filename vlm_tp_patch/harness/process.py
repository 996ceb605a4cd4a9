"""Runs a function in a process group of its own, with a time limit, and leaves nothing behind.

Importing vLLM takes longer than running a tiny model, so one server imports it and forks for each
call. It also ends the calls' process groups when its own parent goes away.

multiprocessing's fork server can't take its place. Each of its children runs the caller's main script again, which
fails for one that uses VllmRunner without a `__main__` guard. And a process has only one, which takes the caller's
environment, while the CPU stand-in and the GPU each need their own from the start.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..telemetry.records import Record
from . import causes, environment, preload


class Finished(NamedTuple):
    value: Any
    log: str
    seconds: float
    records: Sequence[Record] = ()  # those of all its processes


class RunFailed(RuntimeError):
    """A run crashed or hung. `log` has its output, and after a hang the stack of each of its processes."""

    def __init__(self, message: str, log: str, hung: bool = False) -> None:
        super().__init__(message)
        self.log, self.hung = log, hung


def members(group: int) -> list[int]:
    """List a process group's live processes. Not by psutil: `bench` needs only torch and timm, which lack it."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                found.append(int(stat.parent.name))
    return sorted(found)


def end_group(group: int) -> None:
    """Kill a process group. multiprocessing's resource trackers go last, so that they can clean up /dev/shm."""
    try:
        for pid in members(group):
            with contextlib.suppress(OSError):
                if b"multiprocessing.resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)
        _wait_for(group, 3)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    _wait_for(group, 10)


def _wait_for(group: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while members(group) and time.monotonic() < deadline:
        time.sleep(0.02)


def call(
    function: Callable[..., Any],
    *args: Any,
    env: Mapping[str, str] | None = None,
    timeout: float = 600,
    on_gpu: bool = False,
) -> Finished:
    """Run an importable function. The shim is on unless `env` or this process has VLM_TP_PATCH=0."""
    with started(function, *args, env=env, on_gpu=on_gpu) as running:
        while running.is_alive() and time.monotonic() - running.start <= timeout:
            time.sleep(0.02)
        if hung := running.is_alive():
            _dump_stacks(running.group, running.folder / "log")
    if hung:
        raise RunFailed(f"no result within {timeout:.0f} s", running.log, hung=True)
    return running.finish()


def value_of(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return the result of a `call`, or raise ValueError with the cause of its failure."""
    try:
        return call(function, *args, **options).value
    except RunFailed as failure:
        raise ValueError(causes.cause(failure).removeprefix("ValueError: ")) from failure


@contextlib.contextmanager
def started(
    function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None, on_gpu: bool = False
) -> Iterator[Running]:
    """Start a function as `call` does, and end its process group after the block. Several may run at once."""
    folder = Path(tempfile.mkdtemp(dir=environment.scratch()))
    variables = {"VLM_TP_PATCH": "1", **environment.variables(on_gpu), **(env or {})}
    variables.setdefault(environment.RECORDS, str(folder / "records"))
    (folder / "records").touch()
    (folder / "job").write_bytes(pickle.dumps((variables, sys.path, os.getcwd(), pickle.dumps((function, args)))))
    server = _server(on_gpu)
    assert server.stdin and server.stdout
    with contextlib.suppress(BrokenPipeError):
        print(folder, file=server.stdin, flush=True)
    reply = server.stdout.readline()
    if not reply:
        _server.cache_clear()
        output = (environment.scratch() / "server.log").read_text(errors="replace")
        raise RunFailed(f"the harness could not start: {causes.in_log(output) or 'it ended without an error'}", output)
    try:
        yield Running(int(reply), folder)
    finally:
        end_group(int(reply))


class Running:
    def __init__(self, group: int, folder: Path) -> None:
        self.group, self.folder, self.start = group, folder, time.monotonic()

    def is_alive(self) -> bool:
        return not (self.folder / "result").exists() and os.path.exists(f"/proc/{self.group}")

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def finish(self) -> Finished:
        """Return the result of a function that is no longer alive, or raise RunFailed."""
        folder, log = self.folder, self.log
        if not (folder / "result").exists():
            raise RunFailed(_death_of(self.group), log)
        error, value = pickle.loads((folder / "result").read_bytes())
        if error:
            raise RunFailed(
                causes.explain(error, log) if causes.is_symptom(error) else causes.without_pydantic(error), log
            )
        return Finished(value, log, time.monotonic() - self.start, list(_unpickle_all(folder / "records")))


def _death_of(pid: int) -> str:
    """Say how a process that left no result has ended, from the file that the server writes before it reaps one."""
    with contextlib.suppress(OSError, ValueError):
        return f"the process {causes.ending(int((environment.scratch() / f'exit-{pid}').read_text()))}"
    return "the process died"


def _unpickle_all(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _dump_stacks(group: int, log: Path) -> None:
    for pid in members(group):
        with contextlib.suppress(OSError), log.open("a") as file:
            print(
                f"\n--- stack of process {pid} ({Path(f'/proc/{pid}/comm').read_text().strip()})", file=file, flush=True
            )
            os.kill(pid, signal.SIGUSR2)
        time.sleep(0.3)


@functools.cache
def _server(on_gpu: bool) -> subprocess.Popen[str]:
    with (environment.scratch() / "server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({on_gpu})"],
            env={**environment.variables(on_gpu), "VLM_TP_PATCH": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
    atexit.register(end_group, server.pid)
    return server


def serve(on_gpu: bool) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    preload.run(on_gpu)
    signal.signal(signal.SIGCHLD, _reap)
    groups = []
    try:
        for line in sys.stdin:
            folder = Path(line.rstrip("\n"))
            (folder / "log").touch()
            group = os.fork()
            if group == 0:
                replies.close()
                _work(folder)
            os.setpgid(group, group)
            groups.append(group)
            print(group, file=replies, flush=True)
    finally:
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(group) == os.getpid():  # still ours, so the parent died during a call
                    end_group(group)


def _reap(*_: Any) -> None:
    """Record the exit code of each child that has ended, and only then let it disappear from /proc."""
    with contextlib.suppress(ChildProcessError):
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            code = child.si_status if child.si_code == os.CLD_EXITED else -child.si_status
            with contextlib.suppress(OSError):
                Path(os.environ["TMPDIR"], f"exit-{child.si_pid}").write_text(str(code))
            os.waitpid(child.si_pid, 0)


def _work(folder: Path) -> None:
    result: tuple[str | None, Any]
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        variables, sys.path[:], directory, job = pickle.loads((folder / "job").read_bytes())
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(variables)
        importlib.import_module("vlm_tp_patch").install()
        function, args = pickle.loads(job)
        result = None, function(*args)
    except BaseException as error:
        traceback.print_exc()
        result = f"{type(error).__name__}: {error}", None
    try:
        (folder / "partial").write_bytes(pickle.dumps(result))
        (folder / "partial").rename(folder / "result")
    finally:
        os._exit(0)
