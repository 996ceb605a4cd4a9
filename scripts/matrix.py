"""Run `status` and `verify` on real wheels, release by release, and rewrite docs/reference/compatibility.md.

Name releases to run only those; the others keep their last results, which are stored in .venvs/matrix/.
An environment that this script makes is removed again, so it needs disk space for one at a time.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from environments import HOME, RELEASES, ROOT, create

RESULTS, PAGE, MARK = (
    HOME / "matrix",
    ROOT / "docs/reference/compatibility.md",
    "<!-- scripts/matrix.py writes the rest -->\n",
)
IN_EVERY_RUN = ("rank-check", "load-check")  # not `processes`: the stand-in forks its workers, which so have the shim


def ask(command: Path, *words: str) -> Any:
    return json.loads(subprocess.run([command, *words, "--json"], stdout=subprocess.PIPE).stdout)


def run(release: str) -> bool:
    existed = (HOME / release).exists()
    try:
        command = create(release, "--no-cache").with_name("vlm-tp-patch")
        found = {action: ask(command, action) for action in ("status", "verify")}
    except (subprocess.CalledProcessError, json.JSONDecodeError):  # the cause is printed above
        (RESULTS / f"{release}.json").unlink(missing_ok=True)
        return False
    finally:
        if not existed:
            shutil.rmtree(HOME / release, ignore_errors=True)
    (RESULTS / f"{release}.json").write_text(json.dumps(found))
    states = {patch["state"] for patch in found["status"]["patches"]}
    return found["verify"]["exit_code"] == 0 and states <= {"applied", "not-needed"}


def patch_cell(found: dict[str, Any], name: str) -> str:
    state = next(patch["state"] for patch in found["status"]["patches"] if patch["name"] == name)
    if state != "applied":
        return "-" if state == "not-needed" else f"**{state}**"
    rows = [row for row in found["verify"]["rows"] if name in (*row["patches"], *IN_EVERY_RUN)]
    if not all(row["holds"] for row in rows):
        return "**fails**"
    return min((row["level"] for row in rows), default="not run")  # "engine" comes before "model"


def case_cell(found: dict[str, Any], name: str) -> str:
    rows = [row for row in found["verify"]["rows"] if row["case"] == name]
    if not rows:
        if name in found["verify"]["fails_at_tp_1"]:
            return "fails at TP=1"
        return "-" if name in found["verify"]["not_applicable"] else "**not run**"
    return rows[0]["stock"]["verdict"] + ("" if all(row["holds"] for row in rows) else ", **fails patched**")


def table(title: str, corner: str, names: Any, cell: Any, results: dict[str, Any]) -> str:
    rows = [[corner, *results], ["---"] * (len(results) + 1)]
    rows += [[f"`{name}`", *(cell(found, name) for found in results.values())] for name in names]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write_page() -> None:
    results = {release: json.loads((RESULTS / f"{release}.json").read_text()) for release in RELEASES}
    patches = [patch["name"] for patch in next(iter(results.values()))["status"]["patches"]]
    cases = sorted({row["case"] for found in results.values() for row in found["verify"]["rows"]})
    packages = ("transformers", "timm", "torch")
    tables = (
        table("Patches", "Patch", patches, patch_cell, results),
        table("What stock does at TP=2", "Case", cases, case_cell, results),
        table("Installed beside it", "Package", packages, lambda found, p: found["verify"]["versions"][p], results),
    )
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables))


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(RELEASES):
        sys.exit(f"usage: matrix.py [RELEASE ...], from {', '.join(RELEASES)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    failed = [release for release in sys.argv[1:] or RELEASES if not run(release)]
    missing = [release for release in RELEASES if not (RESULTS / f"{release}.json").exists()]
    if missing:
        print(f"{PAGE.name} stays as it is until these have run: {', '.join(missing)}")
    else:
        write_page()
    sys.exit(f"failed on {', '.join(failed)}; see {RESULTS}" if failed else 0)
