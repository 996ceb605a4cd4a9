"""Switches vlm_tp_patch on in an interactive Python whose PYTHONSTARTUP names this file. Scripts don't read it."""

import vlm_tp_patch  # noqa: F401
