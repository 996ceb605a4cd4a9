"""Finds modules and vLLM's model classes without importing them."""

from __future__ import annotations

import importlib.util
import os
import re
import sys

from .patch import Patch

MODELS = "vllm.model_executor.models"
NEWEST_TESTED = (0, 36)


def source_path(module: str) -> str | None:
    """Return the path of a module's source. Given a dotted name, `find_spec` would import the parents, and so torch."""
    package, *rest = module.split(".")
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        base = os.path.join(root, *rest)
        for path in (os.path.join(base, "__init__.py"), base + ".py"):
            if os.path.isfile(path):
                return path
    return None


def version(package: str) -> str | None:
    from importlib import metadata  # here, to keep `import vlm_tp_patch` quick

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(package: str = "vllm") -> tuple[int, ...]:
    """Return the numbers of the installed version, if any. Only wrapt is sure to be installed, not `packaging`."""
    return tuple(int(part) for part in re.findall(r"\d+", version(package) or "")[:3])


def is_untested() -> bool:
    return release()[:2] > NEWEST_TESTED


def target_of(patch: Patch) -> str | None:
    return next((name for name in patch.targets if source_path(name)), None)


def registered_classes() -> dict[str, str]:
    """Map each model class that vLLM registers to its module. Empty until its registry is imported, and on 0.5."""
    homes = (sys.modules.get(f"{MODELS}.registry"), sys.modules.get(MODELS))
    model_registry = next((home.ModelRegistry for home in homes if home and hasattr(home, "ModelRegistry")), None)
    entries = list(getattr(model_registry, "models", {}).values())
    return {e.class_name: e.module_name for e in entries if getattr(e, "module_name", "").startswith("vllm.")}
