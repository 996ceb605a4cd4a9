"""Lets MiniCPM-V 2.0 be built."""

from __future__ import annotations

import inspect
import re
from types import ModuleType

from ...hooks.edits import Edits, need
from ...hooks.patch import NotNeeded


def lora_tables(module: ModuleType, edits: Edits) -> None:
    model_class = getattr(module, "MiniCPMV2_0", None)
    source = inspect.getsource(need(module, "MiniCPMV")) if model_class else ""
    read = re.findall(r"instance_cls\.(\w+)", source)
    missing = {name for name in read if not hasattr(model_class, name)}
    if not missing:
        raise NotNeeded("no attribute is missing")
    for name in missing:
        edits.set(model_class, name, type(need(module.MiniCPMV, name))())
