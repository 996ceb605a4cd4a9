"""`vlm-tp-patch verify`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

from ..harness import environment
from ..harness.cases import CASES
from ..harness.tables import table
from ..harness.verify import integrity, own_model, report
from ..harness.verify import trial as verify
from .long_runs import CANNOT_RUN, OK, REGRESSION, begin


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


def command(args: argparse.Namespace) -> int:
    if args.list:
        print(table(("case", "here"), [(name, case.obstacle() or "applies") for name, case in CASES.items()]))
        return OK
    progress = begin("vllm")
    trials, left_out = _trials(args)
    if args.junit:
        args.junit.parent.mkdir(parents=True, exist_ok=True)
        args.junit.touch()  # fails now, not after the runs
    rows: list[verify.Row] = []
    errors, fail_at_tp_1 = [], []
    for make in trials:
        try:
            trial = make()
            rows += trial.rows(progress)
        except verify.NotApplicable as reason:
            left_out[trial.name] = str(reason)
            fail_at_tp_1.append(trial.name)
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
        record.update(not_applicable=left_out, fails_at_tp_1=fail_at_tp_1, errors=errors, changed_files=changed)
        print(json.dumps(record, indent=2))
    elif rows:
        print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        print(report.verify_text(rows, with_answers=bool(args.model)))
        files = f"differ from their wheels: {', '.join(changed)}" if changed else "match their wheels"
        print(f"Files of {' and '.join(checked)} {files}.")
        print(f"{sum(row.holds for row in rows)} of {len(rows)} hold" + f", {len(errors)} could not run" * bool(errors))
    return code
