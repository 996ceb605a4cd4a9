"""The package's logger, set up on first use because importing logging is slow."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


def log() -> logging.Logger:
    import logging

    logger = logging.getLogger("vlm_tp_patch")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s [vlm_tp_patch] %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.disabled = False  # old vLLM releases disable every logger that exists when they are imported
    return logger
