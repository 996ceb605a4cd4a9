"""Sends the package's log to where vLLM's own goes."""

from __future__ import annotations

import copy
import logging
import os
import sys


class VllmLogHandler(logging.Handler):
    """A handler that picks the destination for each line, since vLLM may be imported and configured at any time."""

    def emit(self, record: logging.LogRecord) -> None:
        tagged = copy.copy(record)
        tagged.msg = f"[vlm_tp_patch] {record.msg}"
        vllm_logger = logging.getLogger("vllm.vlm_tp_patch")
        if "vllm.logger" in sys.modules and vllm_logger.hasHandlers():
            vllm_logger.disabled, tagged.name = False, vllm_logger.name
            if vllm_logger.isEnabledFor(record.levelno):
                vllm_logger.handle(tagged)
        elif logging.root.handlers:
            logging.root.callHandlers(record)
        elif logging.getLogger(record.name).handlers == [self] and record.levelno >= _vllm_level():
            _STDERR.handle(tagged)


def _vllm_level() -> int:
    level = logging.getLevelName(os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper())
    return level if isinstance(level, int) else logging.INFO


HANDLER, _STDERR = VllmLogHandler(), logging.StreamHandler()
_STDERR.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
