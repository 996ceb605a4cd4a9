"""`vlm-tp-patch verify`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..harness import environment
from ..harness.cases import CASES
from ..harness.tables import table
from ..harness.verify import integrity, report, user_model
from ..harness.verify.comparison import MAX_TOKENS, CannotRun, Comparison, NotApplicable, Row, comparison_of
from ..harness.verify.junit import JUnitFile
from .long_runs import CANNOT_RUN, OK, REGRESSION, begin


def _user_comparison(args: argparse.Namespace) -> Comparison:
    asked = args.prompt, args.image, args.video, args.max_tokens
    request = user_model.Request(args.model, args.tp, args.rest, *asked, args.trust_remote_code)
    comparison = user_model.comparison_of(request, args.timeout or 1800)
    return replace(
        comparison, modes=tuple(dict.fromkeys(args.mode)) or comparison.modes, require_split=args.require_split
    )


def _comparisons(args: argparse.Namespace) -> tuple[list[Callable[[], Comparison]], dict[str, str]]:
    """Return what to run, and why the other cases are left out."""
    if args.model:
        if args.case:
            raise ValueError("--case picks built-in cases, so it can't go with --model")
        return [partial(_user_comparison, args)], {}
    if args.image or args.video or args.prompt or args.rest:
        raise ValueError("--image, --video, --prompt and arguments after `--` need --model")
    for name in args.case:
        if name not in CASES:
            raise ValueError(f"there is no case {name!r}. Valid: {', '.join(CASES)}")
        if CASES[name].obstacle():
            raise ValueError(f"case {name} does not apply: {CASES[name].obstacle()}")
    obstacles = {name: CASES[name].obstacle() for name in args.case or CASES}
    cases = [CASES[name] for name, why in obstacles.items() if not why]
    if (args.mode or args.require_split) and not any(case.has_tower for case in cases):
        raise ValueError("--mode and --require-split need a case that has a vision tower")
    options = args.tp, args.timeout or 300, list(dict.fromkeys(args.mode)), args.require_split
    comparisons = [partial(comparison_of, case, *options, args.max_tokens or MAX_TOKENS) for case in cases]
    return list(comparisons), {name: why for name, why in obstacles.items() if why}


def _list(as_json: bool) -> int:
    obstacles = {name: case.obstacle() for name, case in CASES.items()}
    if as_json:
        cases = [
            {"name": name, "applies": not why, "reason": why or "", "by_default": True}
            for name, why in obstacles.items()
        ]
        print(json.dumps({"cases": cases}, indent=2))
    else:
        print(table(("case", "here"), [(name, why or "applies") for name, why in obstacles.items()]))
    return OK


def command(args: argparse.Namespace) -> int:
    if args.list:
        return _list(args.json)
    junit = JUnitFile(args.junit) if args.junit else None
    progress = begin("vllm")
    comparisons, left_out = _comparisons(args)
    rows: list[Row] = []
    errors, fail_at_tp_1 = [], []
    for make in comparisons:
        try:
            comparison = make()
            rows += comparison.rows(progress)
        except NotApplicable as reason:
            left_out[comparison.name] = str(reason)
            fail_at_tp_1.append(comparison.name)
            print(f"vlm-tp-patch: {comparison.name} is left out, because {reason}", file=sys.stderr)
        except CannotRun as error:
            errors.append(str(error))
            print(f"vlm-tp-patch: could not run {error}", file=sys.stderr)
    versions = {name: environment.version(name) for name in ("vllm", "timm", "transformers", "torch")}
    checked = [name for name in ("vllm", "timm") if versions[name]] if rows else []
    changed = [file for name in checked for file in integrity.changed_files(name)]
    code = REGRESSION if changed or not all(row.holds for row in rows) else CANNOT_RUN if errors or not rows else OK

    if junit:
        junit.write(rows, errors, changed if rows else None)
    if args.json:
        record = {"exit_code": code, "versions": versions, "rows": [report.verify_json(row) for row in rows]}
        record.update(not_applicable=left_out, fails_at_tp_1=fail_at_tp_1, errors=errors, changed_files=changed)
        print(json.dumps(record, indent=2, default=str))
    elif rows:
        print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        print(report.verify_text(rows, bool(args.model), args.verbose))
        files = f"differ from their wheels: {', '.join(changed)}" if changed else "match their wheels"
        print(f"Files of {' and '.join(checked)} {files}.")
        if absent := len(left_out) - len(fail_at_tp_1):
            print(f"{absent} of the {len(CASES)} cases don't apply to these packages; --list says why.")
        print(f"{sum(row.holds for row in rows)} of {len(rows)} hold" + f", {len(errors)} could not run" * bool(errors))
    return code
