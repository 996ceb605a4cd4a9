"""Installed entry points. They live outside the package because importing it switches it on."""

import os
import sys


def vllm_plugin() -> None:
    """vLLM calls this in each of its processes. It only logs errors from loading a plugin, not from calling one."""
    if os.environ.get("VLM_TP_PATCH", "").strip():
        import vlm_tp_patch  # noqa: F401  (reads the value, and stays off for 0)


def command() -> int:
    try:
        from vlm_tp_patch.cli.main import main
    except ValueError as error:  # a bad value in one of the variables
        print(f"vlm-tp-patch: {error}", file=sys.stderr)
        return 2
    return main()
