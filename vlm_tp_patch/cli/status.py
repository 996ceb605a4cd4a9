"""`vlm-tp-patch status`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
import textwrap
from collections import Counter

from .. import __version__, settings
from ..build_id import build_id
from ..harness import environment
from ..patching import startup
from ..patching.modules import is_untested, target_of
from ..patching.patch import FAILED, PENDING, UNSUPPORTED, Status
from ..patching.registry import registry


def command(args: argparse.Namespace) -> int:
    switch = _switch()  # before vLLM is imported, which sets the variable
    records = _records()
    broken = [record.name for record in records if record.state in (FAILED, UNSUPPORTED)]
    vllm, untested = environment.version("vllm"), is_untested()
    chosen = registry.settings
    if args.json:
        report = {"version": __version__, "build": build_id(), "vllm": vllm, "untested": untested, "switch": switch}
        report.update(mode=chosen.mode, strict=chosen.strict)
        edits = [{"patch": edit.owner, "target": edit.target} for edit in registry.edits()]
        patches = [record._asdict() for record in records]
        print(json.dumps({**report, "settings": chosen.facts(), "patches": patches, "edits": edits}, indent=2))
    else:
        print(
            f"vlm_tp_patch {build_id()}, vLLM {vllm or 'not installed'}, mode {chosen.mode}"
            + ", strict" * chosen.strict
        )
        if untested:
            print("This vLLM release is untested. Patches still decide from its code; run `vlm-tp-patch verify`.")
        print("Settings:", ", ".join(f"{k}={v}" for k, v in chosen.facts().items() if k != settings.SWITCH))
        print(f"Switch: {switch}\n")
        _print_table(records, broken)
    return 1 if broken else 0


def _records() -> list[Status]:
    """Return each patch's status. That is known only once its target is imported, so this imports them all."""
    problems = {}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with contextlib.redirect_stdout(sys.stderr):
        for name, patch in registry.patches.items():
            target = target_of(patch)
            for module in filter(None, (target, patch.waits_for)) if target and registry.state(name) == PENDING else ():
                try:
                    importlib.import_module(module)
                except Exception as error:
                    problems[name] = f"{module} can't be imported here: {type(error).__name__}: {error}"
    return [r._replace(reason=problems.get(r.name, r.reason)) if r.state == PENDING else r for r in registry.status()]


def _print_table(records: list[Status], broken: list[str]) -> None:
    width = max(len(record.name) for record in records) + 2
    for record in sorted(records, key=lambda record: record.state):
        start = f"{record.name:<{width}}{record.state:<13}"
        print(textwrap.fill(record.reason, 120, initial_indent=start, subsequent_indent=" " * len(start)))
    totals = Counter(record.state for record in records)
    print(f"\nOf {len(records)} patches: " + ", ".join(f"{totals[state]} {state}" for state in sorted(totals)) + ".")
    if broken:
        print(f"vLLM runs without {', '.join(broken)}. For those, use a release in docs/reference/compatibility.md.")
        print(f"To do without them and silence the warnings, set {settings.SKIP}={','.join(broken)}.")


def _switch() -> str:
    if not registry.settings.enabled:
        return f"off, because {settings.SWITCH}={os.environ[settings.SWITCH]}"
    if startup.pth_file().exists():
        return f"on for this environment, through {startup.pth_file()}"
    if settings.is_set(settings.SWITCH):
        return f"on, because {settings.SWITCH}={os.environ[settings.SWITCH]}"
    return f"off until asked for: `import vlm_tp_patch`, {settings.SWITCH}=1 or `vlm-tp-patch run`. Once on:"
