"""Install the newest tested vLLM into .venvs/, and set stock beside patched at TP=2.

The real SmolVLM answers a question about a photograph, and the built-in cases of `vlm-tp-patch verify` follow.
Arguments go to the second, such as `--case deepseek-vl2`. The exit code is the worse of the two runs'.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import environments

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What animal is this?"
FEW_TILES = '{"size": {"longest_edge": 1024}}'  # the default of 13 tiles takes minutes on a CPU
# scikit-image ships Stefan van der Walt's photograph of a cat, under CC0.
FETCH = """
import sys, huggingface_hub, PIL.Image, skimage.data
PIL.Image.fromarray(skimage.data.chelsea()).save(sys.argv[2])
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""
Report = dict[str, Any]  # the JSON of `verify`


def verify(python: Path, *words: str) -> Report:
    done = subprocess.run([python.with_name("vlm-tp-patch"), "verify", "--json", *words], stdout=subprocess.PIPE)
    if not done.stdout:  # it has printed the cause
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def ask_smolvlm(python: Path) -> tuple[int, list[str]]:
    """Return the exit code and the lines to print."""
    with tempfile.TemporaryDirectory() as folder:
        photograph = f"{folder}/cat.png"
        print(f"downloading {MODEL}", file=sys.stderr, flush=True)
        fetched = subprocess.run([python, "-c", FETCH, MODEL, photograph], stderr=subprocess.PIPE, text=True)
        if fetched.returncode:
            cause = textwrap.shorten(fetched.stderr.strip().rpartition("\n")[2], 110)
            return 0, [f"{MODEL} could not be downloaded, so only the built-in cases ran.", f"  {cause}"]
        options = "--max-model-len=1024", "--max-num-seqs=2", "--mm-processor-kwargs", FEW_TILES
        report = verify(python, MODEL, "--image", photograph, "--prompt", QUESTION, "--", *options)
    lines = [f'{MODEL} at TP=2, about a photograph of a cat: "{QUESTION}"']
    for row in report["rows"]:
        lines.append(f"  {row['reference']:<13} {row['expected'][0].strip()!r}")
        lines += [f"  {side:<13} {_outcome(row[side])}" for side in ("stock", "patched")]
    return report["exit_code"], lines + report["errors"]


def _outcome(side: Report) -> str:
    text = side["detail"] or repr(side["answers"][0].strip())
    return textwrap.shorten(f"{side['verdict']}: {text}", 104, placeholder=" ...")


def summary(report: Report) -> list[str]:
    """Group the cases by their verdicts."""
    cases: dict[str, dict[str, None]] = defaultdict(dict)
    for row in report["rows"]:
        patched = row["patched"]["verdict"] if row["holds"] else f"{row['patched']['verdict'].upper()} ({row['mode']})"
        cases[f"stock {row['stock']['verdict']}, patched {patched}:"][row["case"]] = None
    devices = " and ".join(sorted({row["device"] for row in report["rows"]}))
    lines = [f"The built-in cases, tiny models with random weights (vLLM {report['versions']['vllm']}, {devices}):"]
    for verdicts, names in sorted(cases.items()):
        first = f"  {verdicts:<30} "
        indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
        lines += textwrap.wrap(", ".join(names), 120, **indents, break_on_hyphens=False)
    lines.append("A case is run in each mode. own-* are vLLM's own encoders; the others are timm's or Transformers'.")
    lines += [*report["errors"], *(f"{file} differs from its wheel" for file in report["changed_files"])]
    return [*lines, f"{sum(row['holds'] for row in report['rows'])} of {len(report['rows'])} patched runs are right."]


def main(python: Path, words: list[str]) -> int:
    code, lines = ask_smolvlm(python)
    print("", *lines, "", sep="\n", file=sys.stderr)  # the cases take minutes
    cases = verify(python, *words)
    print("", *lines, "", *summary(cases), sep="\n")
    if cases["exit_code"]:
        print(f"For the causes, run {python.with_name('vlm-tp-patch')} verify --case NAME")
    else:
        print("To serve a model, go on with docs/deploying.md.")
    return 1 if 1 in (code, cases["exit_code"]) else max(code, cases["exit_code"])


if __name__ == "__main__":
    sys.exit(main(environments.create(environments.NEWEST), sys.argv[1:]))
