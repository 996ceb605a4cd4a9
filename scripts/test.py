"""Install three vLLM releases into .venvs/, lint, and run the tests beside each. Arguments go to pytest."""

from __future__ import annotations

import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

from environments import HOME, NEWEST, ROOT, create, uv

RELEASES = (NEWEST, "0.9.2", "0.5.4")
LINTERS = (["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"])
NONE_SELECTED = 5  # pytest's exit code


def check(release: str) -> Counter[str]:
    python, report, counts = create(release), HOME / f"junit-{release}.xml", Counter[str]()
    for linter in LINTERS if release == NEWEST else ():
        counts["failed"] += subprocess.run([python, "-m", *linter], cwd=ROOT).returncode != 0
    report.unlink(missing_ok=True)
    command = [
        python,
        "-u",
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        "--durations=10",
        f"--junitxml={report}",
        *sys.argv[1:],
    ]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as pytest:
        for line in pytest.stdout or ():
            print(f"[{release}] {line}", end="", flush=True)
    for test in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        kinds = {child.tag for child in test}
        counts["failed" if kinds & {"failure", "error"} else "skipped" if "skipped" in kinds else "passed"] += 1
    if pytest.returncode not in (0, NONE_SELECTED):
        counts["failed"] = counts["failed"] or 1
    return counts


if __name__ == "__main__":
    start = time.monotonic()
    uv()
    with ThreadPoolExecutor(2) as pool:  # the newest release has as many tests as the others together
        total = sum(pool.map(check, RELEASES), Counter[str]())
    summary = ", ".join(f"{total[kind]} {kind}" for kind in ("failed", "passed", "skipped") if total[kind])
    print(f"===== {summary or 'no tests ran'} in {time.monotonic() - start:.0f}s =====")
    sys.exit(bool(total["failed"] or not total["passed"]))
