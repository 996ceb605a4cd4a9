"""The package's logger, set up on first use because importing logging is slow."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


def log() -> logging.Logger:
    import logging

    from .log_handler import HANDLER

    logger = logging.getLogger("vlm_tp_patch")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.addHandler(HANDLER)  # each time, because configuring a logger removes its handlers
    logger.propagate = False
    logger.disabled = False  # old vLLM releases disable every logger that exists when they are imported
    return logger
