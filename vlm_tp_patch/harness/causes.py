"""Finds the cause of a failed run in its output."""

from __future__ import annotations

import re

from . import process


def cause(failure: process.RunFailed) -> str:
    """Return why a run failed. vLLM's front end only reports a worker's failure, whose traceback comes first."""
    tracebacks = failure.log.partition("Traceback (most recent call last)")[2]
    first = re.search(r"\b\w*(?:Error|Exception|Mismatch)(?::.*)?$", tracebacks, re.MULTILINE)
    if failure.hung:
        return f"{failure}, after {first[0]}" if first else str(failure)
    return first[0] if first else str(failure)
