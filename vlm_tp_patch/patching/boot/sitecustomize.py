"""Switches vlm_tp_patch on in every Python that has this file's folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

try:
    if importlib.util.find_spec("vlm_tp_patch"):  # other interpreters may see this folder too
        import vlm_tp_patch  # noqa: F401
finally:
    # Python runs only the first sitecustomize that it finds, so run the one that this file hides.
    _folders = [os.path.realpath(entry) for entry in sys.path]
    _here = os.path.realpath(os.path.dirname(__file__))
    _later = [folder for folder in _folders[_folders.index(_here) :] if folder != _here]
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _later)
    if _hidden and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
