"""Lint, and run the tests without vLLM and beside three of its releases. Installs what it needs into .venvs/.

With --quick: lint, unit/ and ranks/ alone, which need no vLLM. Other arguments go to pytest.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from environments import HOME, NEWEST, ROOT, create, create_plain, uv

LINTERS = (["ruff", "check", "."], ["ruff", "format", "--check", "."], ["lint-imports", "--no-logo"], ["mypy"])
NONE_SELECTED = 5  # pytest's exit code
# Without bytecode, each process would compile torch and vLLM anew.
ENV = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1"}
ENV["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # with huge pages, importing vLLM takes a tenth less
failures: list[str] = []  # printed last, since the jobs' lines are interleaved and a CI log may keep only its end


def lint(python: Path) -> Counter[str]:
    runs = [subprocess.run([python.with_name(tool), *options], cwd=ROOT, env=ENV) for tool, *options in LINTERS]
    failed = [" ".join(linter) for linter, run in zip(LINTERS, runs) if run.returncode]
    failures.extend(failed)
    return Counter(failed=len(failed))


def pytest(python: Path, *arguments: str, part: str = "") -> Counter[str]:
    """tests/conftest.py picks the tests that belong in this environment."""
    name, counts = python.parents[1].name + f"-{part}" * bool(part), Counter[str]()
    report = HOME / f"junit-{name}.xml"
    report.unlink(missing_ok=True)
    command = [python, "-u", "-m", "pytest", "--tb=short", f"--junitxml={report}", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=ENV, **output) as run:
        for line in run.stdout or ():
            print(f"[{name}] {line}", end="", flush=True)
    for test in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        kinds = {child.tag for child in test}
        counts["failed" if kinds & {"failure", "error"} else "skipped" if "skipped" in kinds else "passed"] += 1
        for error in (*test.iter("failure"), *test.iter("error")):
            failures.append(f"[{name}] {test.get('classname')}::{test.get('name')}\n{(error.text or '')[-2000:]}")
    if run.returncode not in (0, NONE_SELECTED) and not counts["failed"]:
        failures.append(f"[{name}] pytest exited with {run.returncode}")
        counts["failed"] = 1
    return counts


def quick(arguments: list[str]) -> list[Counter[str]]:
    python = create_plain()
    with ThreadPoolExecutor(1) as pool:
        linted = pool.submit(lint, python)
        only = ["-m", "not thorough and not gpu", "-q", "-n2", "--dist=loadfile"]
        return [pytest(python, *only, *arguments), linted.result()]


def everything(arguments: list[str]) -> list[Counter[str]]:
    newest = create(NEWEST)

    def check(release: str | None, part: str = "") -> Counter[str]:
        python = newest if release == NEWEST else create(release) if release else create_plain()
        linted = Counter[str]() if release else lint(python)
        return linted + pytest(
            python, "--each-test-once", "-v", "--durations=10", f"--part={part}", *arguments, part=part
        )

    jobs = [(NEWEST, "integration"), ("0.9.2",), (NEWEST, "others"), ("0.5.4",), (None,)]  # the longest first
    with ThreadPoolExecutor(3) as pool:  # a third keeps two cores busy while tests wait
        return list(pool.map(lambda job: check(*job), jobs))


if __name__ == "__main__":
    start, given = time.monotonic(), sys.argv[1:]
    uv()
    tier = quick if "--quick" in given else everything
    total = sum(tier([argument for argument in given if argument != "--quick"]), Counter[str]())
    for failure in failures:
        print("FAILED", failure)
    summary = ", ".join(f"{total[kind]} {kind}" for kind in ("failed", "passed", "skipped") if total[kind])
    print(f"===== {summary or 'no tests ran'} in {time.monotonic() - start:.0f}s =====")
    sys.exit(bool(total["failed"] or not total["passed"]))
