"""Every way of switching the shim on, and that nothing else does."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import wrapt
from support import COMMAND, IS_ON, OFF, ROOT, output, python, run, started, variables

from vlm_tp_patch.patching import startup

EXAMPLE = ROOT / "sitecustomize_example"


def test_installed_but_not_asked_for(tmp_path):
    assert python(IS_ON) == "on=False"
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it():\n    assert 'vlm_tp_patch' not in sys.modules\n")
    assert "1 passed" in output(sys.executable, "-m", "pytest", cwd=tmp_path)


def test_the_example_is_the_file_that_run_uses():
    assert (EXAMPLE / "sitecustomize.py").read_text() == (startup.BOOT / "sitecustomize.py").read_text()


def test_sitecustomize_also_runs_the_one_it_hides(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('the other one')")
    for path in ([EXAMPLE, tmp_path], [EXAMPLE, startup.BOOT, EXAMPLE, tmp_path]):
        assert output(sys.executable, "-c", IS_ON, path=path).splitlines() == ["the other one", "on=True"]
    assert output(sys.executable, "-c", IS_ON, path=path, env=OFF).splitlines() == ["the other one", "on=False"]


@pytest.mark.parametrize("env, wanted", [({}, "on=True"), (OFF, "on=False")])
def test_pythonstartup_in_a_terminal(env, wanted, tmp_path):
    env = {"PYTHONSTARTUP": EXAMPLE / "pythonstartup.py", "HOME": tmp_path, **env}
    ours, theirs = pty.openpty()
    with started([sys.executable], variables(env, False), stdin=theirs, stdout=theirs, stderr=theirs):
        os.write(ours, f"{IS_ON}\n".encode())
        screen = ""
        while "on=True" not in screen and "on=False" not in screen and select.select([ours], [], [], 20)[0]:
            screen += os.read(ours, 4096).decode()
    assert wanted in screen
    assert python(IS_ON, env=env) == "on=False"  # scripts don't read it


def test_run_passes_on_arguments_and_the_exit_code():
    code = f"{IS_ON}; print(sys.argv[1:]); sys.exit(7)"
    done = run(COMMAND, "run", "--", sys.executable, "-c", code, "a b", "--", "--json", "")
    assert (done.returncode, done.stdout.splitlines()) == (7, ["on=True", "['a b', '--', '--json', '']"])
    assert output(COMMAND, "run", "--", sys.executable, "-c", IS_ON, env=OFF) == "on=False"
    missing = run(COMMAND, "run", "--", "no-such-command")
    assert missing.returncode == 127 and "no-such-command" in missing.stderr
    assert run(COMMAND, "run").returncode == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPIPE])
def test_run_passes_on_signals(number):
    command = [COMMAND, "run", "--", "sh", "-c", "echo ready; exec sleep 60"]
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started(command, variables(standin=False), **options) as child:
        child.stdout.readline()
        child.send_signal(number)
        assert child.wait(10) == -number


def test_enable_disable_and_a_leftover_file(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it may lead to the checkout
    venv.create(tmp_path)
    interpreter, site = tmp_path / "bin/python", next(tmp_path.glob("lib/*/site-packages"))
    for package in (ROOT / "vlm_tp_patch", Path(wrapt.__file__).parent):
        shutil.copytree(package, site / package.name)

    def command(name):
        return output(interpreter, "-m", "vlm_tp_patch", name)

    assert output(interpreter, "-c", IS_ON) == "on=False"
    assert command("enable") == command("enable") and "installed elsewhere" in command("enable")  # it has no RECORD
    assert output(interpreter, "-c", IS_ON) == "on=True" and "on for this environment" in command("status")
    assert output(interpreter, "-c", IS_ON, env=OFF) == "on=False"
    assert "Removed" in command("disable") and "not enabled" in command("disable")
    assert output(interpreter, "-c", IS_ON) == "on=False"

    command("enable")
    shutil.rmtree(site / "vlm_tp_patch")
    done = run(interpreter, "-c", IS_ON)
    assert (done.returncode, done.stdout, done.stderr) == (0, "on=False\n", "")
