"""What `verify` and `bench` do with their arguments."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from ..harness import environment, process
from ..harness.bench import run as bench
from ..harness.cases import CASES
from ..harness.verify import integrity, own_model, report
from ..harness.verify import trial as verify
from ..hooks.registry import source_path

OK, REGRESSION, CANNOT_RUN = 0, 1, 2
_START = time.monotonic()


def _progress(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _require(*packages: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(CANNOT_RUN))  # unwinds, which ends the child processes
    for package in packages:
        if source_path(package) is None:
            raise ValueError(f"{package} is not installed; `pip install 'vlm-tp-patch[vllm]'` brings it")


def _trials(args: argparse.Namespace) -> tuple[list[Callable[[], verify.Trial]], dict[str, str]]:
    """What to run, and why the other cases are left out."""
    if args.model:
        if args.case:
            raise ValueError("--case picks built-in cases, so it can't go with --model")
        request = args.model, args.tp, args.image, args.prompt, args.trust_remote_code, args.rest
        return [partial(own_model.trial_of, *request, args.timeout or 1800)], {}
    if args.image or args.prompt or args.rest:
        raise ValueError("--image, --prompt and arguments after `--` need --model")
    for name in args.case:
        if name not in CASES:
            raise ValueError(f"there is no case {name!r}. Valid: {', '.join(CASES)}")
        if CASES[name].obstacle():
            raise ValueError(f"case {name} does not apply: {CASES[name].obstacle()}")
    obstacles = {name: CASES[name].obstacle() for name in args.case or CASES}
    trials = [
        partial(verify.trial_of, CASES[name], args.tp, args.timeout or 300)
        for name, why in obstacles.items()
        if not why
    ]
    return list(trials), {name: why for name, why in obstacles.items() if why}


def run_verify(args: argparse.Namespace) -> int:
    if args.list:
        print(report.table(("case", "here"), [(name, case.obstacle() or "applies") for name, case in CASES.items()]))
        return OK
    _require("vllm")
    trials, left_out = _trials(args)
    if args.junit:
        args.junit.parent.mkdir(parents=True, exist_ok=True)
        args.junit.touch()  # fails now, not after the runs
    rows: list[verify.Row] = []
    errors = []
    for make in trials:
        try:
            trial = make()
            rows += trial.rows(_progress)
        except verify.NotApplicable as reason:
            left_out[trial.name] = str(reason)
            print(f"vlm-tp-patch: {trial.name} is left out, because {reason}", file=sys.stderr)
        except verify.CannotRun as error:
            errors.append(str(error))
            print(f"vlm-tp-patch: could not run {error}", file=sys.stderr)
    versions = {name: environment.version(name) for name in ("vllm", "timm", "transformers", "torch")}
    checked = [name for name in ("vllm", "timm") if versions[name]] if rows else []
    changed = [file for name in checked for file in integrity.changed_files(name)]
    code = REGRESSION if changed or not all(row.holds for row in rows) else CANNOT_RUN if errors or not rows else OK

    if args.junit:
        report.write_junit(args.junit, rows, errors, changed)
    if args.json:
        record = {"exit_code": code, "versions": versions, "rows": [report.verify_json(row) for row in rows]}
        print(json.dumps({**record, "not_applicable": left_out, "errors": errors, "changed_files": changed}, indent=2))
    elif rows:
        print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        print(report.verify_text(rows, with_answers=bool(args.model)))
        files = f"differ from their wheels: {', '.join(changed)}" if changed else "match their wheels"
        print(f"Files of {' and '.join(checked)} {files}.")
        print(f"{sum(row.holds for row in rows)} of {len(rows)} hold" + f", {len(errors)} could not run" * bool(errors))
    return code


def run_bench(args: argparse.Namespace) -> int:
    _require("torch", "timm")
    try:
        result = bench.run(args.model or bench.DEEPSEEK_TOWER, args.tp, args.tiles, args.mode, args.dtype, _progress)
    except process.RunFailed as failure:
        raise ValueError(f"the benchmark failed: {failure}") from failure
    print(json.dumps(result, indent=2) if args.json else report.bench_text(result))
    return OK
