"""Runs first in every process that the harness starts. It does not import vlm_tp_patch."""

import faulthandler
import importlib.machinery
import importlib.util
import io
import os
import signal
import sys

import record_file  # noqa: F401

faulthandler.register(signal.SIGUSR2)  # how the harness asks a hung process for its stack
# vLLM writes a worker's name and its line apart. Unbuffered, another process's output could come between them.
for _stream in sys.stdout, sys.stderr:
    if isinstance(_stream, io.TextIOWrapper):
        _stream.reconfigure(write_through=False, line_buffering=True)
if os.environ.get("VLM_TP_HARNESS_CPU"):
    import cpu_standin  # noqa: F401
if os.environ.get("VLM_TP_HARNESS_TINY"):
    import tiny_timm  # noqa: F401
if os.environ.get("VLM_TP_HARNESS_STAGES"):
    import stage_times  # noqa: F401
if os.environ.get("VLM_TP_HARNESS_PROJECTED"):
    import projected_ranks  # noqa: F401

_here = [os.path.realpath(entry) for entry in sys.path].index(os.path.dirname(os.path.realpath(__file__)))
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[_here + 1 :])
if _hidden and _hidden.loader and _hidden.origin != __file__:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
