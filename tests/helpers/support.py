"""Ways to run real processes. All have a time limit and end their own process group."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vlm_tp_patch.harness import Prompt, environment, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.telemetry.records import TowerPlan

HELPERS = Path(__file__).resolve().parent
ROOT = HELPERS.parent.parent
COMMAND = str(Path(sys.executable).with_name("vlm-tp-patch"))
OFF = {"VLM_TP_PATCH": "0"}
IS_ON = "import sys; m = sys.modules.get('vlm_tp_patch'); print('on=%s' % bool(m and m._registry.installed))"
SMALL_TILES = {"size": {"longest_edge": 1024}}  # 3 or 5 tiles for an image; its default of up to 17 takes minutes

# So that the commands which tests start use the checkpoints that are already built.
os.environ.setdefault(environment.CHECKPOINTS, str(environment.scratch() / "checkpoints"))


@functools.cache
def smolvlm():
    """The real model's folder, so that every process reads one revision."""
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"])


def variables(env=None, standin=True, path=()):
    """A fresh process's environment. A value of None removes a variable."""
    base = environment.variables() if standin else dict(os.environ)
    base = {name: value for name, value in base.items() if not name.startswith("VLM_TP_PATCH")}
    counting = HELPERS / "counted" if "WORK" in (env or {}) else None  # its sitecustomize runs after the stand-in's
    folders = [*path, base.get("PYTHONPATH"), counting, HELPERS, ROOT / "scripts"]
    base["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    return {name: str(value) for name, value in {**base, **(env or {})}.items() if value is not None}


@contextlib.contextmanager
def started(command, env, **options):
    child = subprocess.Popen(list(map(str, command)), env=env, text=True, start_new_session=True, **options)
    try:
        yield child
    finally:
        process.end_group(child.pid)
        child.wait()


def run(*command, env=None, standin=False, path=(), timeout=400, cwd=None):
    """Output goes to files: a worker that outlives the command would hold a pipe open."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": cwd or environment.scratch()}
        with started(command, variables(env, standin, path), **options) as child:
            child.wait(timeout)
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(command, child.returncode, out.read(), err.read())


def eventually(condition, seconds=60):
    """Return whether `condition()` comes true in time. A fixed pause would be too short on a busy machine."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout.strip()


def python(code, **options):
    """The last line that a new interpreter prints."""
    return output(sys.executable, "-c", code, **options).rpartition("\n")[2]


def call(name, function, *args, env=None, timeout=120):
    """Run `function` in a process that can build the tiny model of case `name`."""
    return process.call(function, *args, env={**CASES[name].env, **(env or {})}, timeout=timeout)


def engine_args(name, tp=2, **changes):
    return {**CASES[name].engine_args(), "tensor_parallel_size": tp, **changes}


def generate(name, tp=2, env=None, prompts=None, timeout=120, **changes):
    """Case `name` in the full engine: `.value` has the answers and `.log` the output."""
    job = runners.generate, engine_args(name, tp, **changes), prompts or CASES[name].prompts()
    return call(name, *job, env=env, timeout=timeout)


def towers_of(finished):
    return [record for record in finished.records if isinstance(record, TowerPlan)]


@functools.cache
def reference(name):
    case = CASES[name]
    if case.reference == "Hugging Face":
        return call(name, runners.generate_with_hf, case.checkpoint(), {}, case.prompts(), env=OFF).value
    return generate(name, 1, OFF).value


@functools.cache
def smolvlm_case(count=2):
    """Real photographs, tall and wide, and Hugging Face's answers."""
    from PIL import Image
    from skimage import data

    cat, astronaut = Image.fromarray(data.chelsea()), Image.fromarray(data.astronaut()[:, 100:340])
    text = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"
    prompts = [Prompt(text, [photograph]) for photograph in (astronaut, cat)[:count]]
    job = runners.generate_with_hf, smolvlm(), {"processor_kwargs": SMALL_TILES}, prompts
    return prompts, process.call(*job, env=OFF).value
