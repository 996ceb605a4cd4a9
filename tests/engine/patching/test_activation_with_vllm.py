"""The ways of switching on that involve vLLM. The others are in tests/unit."""

import sys

from support import IS_ON, ROOT, output, run, variables

EXAMPLE = ROOT / "sitecustomize_example"


def test_vllm_loads_it_only_if_the_variable_asks():
    code = f"""
import os, vllm.plugins
for switch in "", "0", "1":
    os.environ["VLM_TP_PATCH"], vllm.plugins.plugins_loaded = switch, False
    if os.fork() == 0:
        vllm.plugins.load_general_plugins()
        exec({IS_ON!r})
        os._exit(0)
    os.wait()
"""
    lines = output(sys.executable, "-c", code, standin=True).splitlines()
    assert [line for line in lines if line.startswith("on=")] == ["on=False", "on=False", "on=True"]


def test_vllm_can_name_its_processes_when_the_switch_is_the_first_variable():
    """A shell puts it there for `VLM_TP_PATCH=1 vllm serve`."""
    code = "import vlm_tp_patch, vllm.config, setproctitle as s; s.setproctitle('VLLM::Worker')"
    code += "; print(open('/proc/self/comm').read())"
    env = [f"{name}={value}" for name, value in variables().items()]
    assert output("env", "-i", "VLM_TP_PATCH=1", *env, sys.executable, "-c", code).endswith("VLLM::Worker")


def test_a_bad_value_stops_vllm_although_python_ignores_sitecustomize_errors():
    done = run(sys.executable, "-c", "import vllm", path=[EXAMPLE], env={"VLM_TP_PATCH_MODE": "both"}, standin=True)
    assert done.returncode == 1 and "Use one of: auto, data, weights" in done.stderr.splitlines()[-1]
