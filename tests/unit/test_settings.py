"""The environment variables."""

import json
import os
import re
import sys

import pytest
from support import COMMAND, output, python, run

from vlm_tp_patch import settings

STATES = "import json, vlm_tp_patch; print(json.dumps({r.name: r[1:] for r in vlm_tp_patch.status()}))"


@pytest.mark.parametrize("value, on", [("0", False), (" OFF ", False), ("False", False), (" On", True), ("TRUE", True)])
def test_switch_values(value, on):
    found = json.loads(python(STATES, env={"VLM_TP_PATCH": value, "VLM_TP_PATCH_MODE": " Weights "}))
    assert ({state for state, _ in found.values()} != {"skipped"}) == on


@pytest.mark.parametrize(
    "variable, value, advice",
    [
        ("VLM_TP_PATCH", "2", "1, true, on, yes, 0, false, off, no"),
        ("VLM_TP_PATCH_MODE", "tiles", "auto, data, weights"),
        ("VLM_TP_PATCH_STRICT", "very", "1, true, on"),
        ("VLM_TP_PATCH_THREADS", "0", "from 1 to 256"),
        ("VLM_TP_PATCH_SKIP", "openvla,depseek", "Did you mean 'deepseek-vl2'?"),
    ],
)
def test_a_bad_value_is_refused(variable, value, advice):
    imported = run(sys.executable, "-c", "import vlm_tp_patch", env={variable: value})
    assert imported.returncode == 1 and advice in imported.stderr and variable in imported.stderr
    for command in ([COMMAND], [sys.executable, "-m", "vlm_tp_patch"]):
        done = run(*command, "status", env={variable: value})
        assert done.returncode == 2 and advice in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def given(monkeypatch):
    """Reads the settings from exactly these variables."""

    def read(**variables):
        others = {name: value for name, value in os.environ.items() if not name.startswith(settings.SWITCH)}
        monkeypatch.setattr(os, "environ", {**others, **variables})
        return settings.read(["first-patch", "second"])

    return read


def test_facts_do_not_depend_on_spelling(given):
    chosen = given(VLM_TP_PATCH_MODE=" Data", VLM_TP_PATCH_SKIP="second, FIRST_patch,", VLM_TP_PATCH_STRICT="yes")
    model_facts = {"VLM_TP_PATCH_MODE": "data", "VLM_TP_PATCH_SKIP": "first-patch,second"}
    assert chosen.rank_facts() == {"VLM_TP_PATCH": "1", **model_facts, "VLM_TP_PATCH_STRICT": "1"}
    assert chosen.facts() == {**chosen.rank_facts(), "VLM_TP_PATCH_THREADS": "auto"}
    assert chosen.model_facts() == model_facts
    assert given().facts() == given(VLM_TP_PATCH="on", VLM_TP_PATCH_MODE="auto", VLM_TP_PATCH_STRICT=" ").facts()


def test_workers_are_sent_what_is_set_but_for_the_switch(given):
    given(VLM_TP_PATCH="1", VLM_TP_PATCH_MODE="data", VLM_TP_PATCH_SKIP=" ", VLM_TP_PATCH_STRICT="0")
    assert settings.for_workers() == {"VLM_TP_PATCH_MODE": "data", "VLM_TP_PATCH_STRICT": "0"}


def test_switching_off_works_beside_a_bad_value(given):
    assert given(VLM_TP_PATCH="0", VLM_TP_PATCH_MODE="tiles", VLM_TP_PATCH_SKIP="none") == settings.Settings(False)


def test_status_shows_every_setting():
    env = {"VLM_TP_PATCH": "0"}  # so that it imports no vLLM
    facts = settings.Settings(enabled=False).facts()
    assert json.loads(output(COMMAND, "status", "--json", env=env))["settings"] == facts
    text = output(COMMAND, "status", env=env)
    assert "concurrent-preprocessing-offline  " in text  # the longest name
    assert re.fullmatch(r"Of (\d+) patches: \1 skipped\.", text.splitlines()[-1])
    assert all(f"{variable}={value}" in text for variable, value in facts.items())
