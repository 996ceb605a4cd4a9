"""Sends the package's log to where vLLM's own goes."""

from __future__ import annotations

import copy
import logging
import os
import sys


class Relay(logging.Handler):
    """It decides for each line, since vLLM may be imported and configured at any time."""

    def emit(self, record: logging.LogRecord) -> None:
        tagged = copy.copy(record)
        tagged.msg = f"[vlm_tp_patch] {record.msg}"
        ours = logging.getLogger("vllm.vlm_tp_patch")
        if "vllm.logger" in sys.modules and ours.hasHandlers():
            ours.disabled, tagged.name = False, ours.name
            if ours.isEnabledFor(record.levelno):
                ours.handle(tagged)
        elif logging.root.handlers:
            logging.root.callHandlers(record)
        elif logging.getLogger(record.name).handlers == [self] and record.levelno >= _least_level():
            _STDERR.handle(tagged)


def _least_level() -> int:
    level = logging.getLevelName(os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper())
    return level if isinstance(level, int) else logging.INFO


RELAY, _STDERR = Relay(), logging.StreamHandler()
_STDERR.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
