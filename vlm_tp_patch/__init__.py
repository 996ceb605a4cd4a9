"""Tensor-parallel fixes for vision-language models in stock vLLM. Importing this package switches them on."""

from __future__ import annotations

import sys
from typing import Any

from . import settings as _settings
from .build_id import VERSION as _VERSION
from .integration.catalog import PATCHES as _PATCHES
from .patching.patch import Status
from .patching.registry import registry as _registry
from .telemetry import events as _events
from .telemetry import records as _records
from .telemetry.counters import tally as _tally
from .telemetry.log import log as _log

__version__ = _VERSION
__all__ = ["Status", "install", "parallelize", "register_plan", "status", "uninstall"]


def install() -> None:
    """Apply each patch once its target is imported. Does nothing while VLM_TP_PATCH=0."""
    _registry.install()


def uninstall() -> None:
    """Restore every patched attribute. Built models keep their layouts; native towers lose their fast paths."""
    _registry.uninstall()


def status() -> list[Status]:
    """Return the state of each patch in this process."""
    return _registry.status()


def parallelize(model: Any, group: Any = None, mode: str = "auto") -> Any:
    """Split a loaded timm or Transformers vision model in place, for inference, and return it.

    Every rank of `group` (torch.distributed's default group if None) makes this call, and then
    calls the model with the same input. `mode` is "auto", "data" or "weights".
    """
    from .encoder import standalone

    if not _registry.settings.enabled:
        standalone.check_arguments(model, mode)
        return model
    return standalone.parallelize(model, group, mode)


def register_plan(
    class_name: str, *, tower: str | None = None, heads: str | None = None, widths: tuple[str, ...] = ()
) -> None:
    """Describe a module class that is not part of timm or transformers. Call it before the model is built.

    For a model, `tower` is the path of its vision tower. For an attention or MLP layer, registering
    lets weights mode validate and shard it; `heads` and `widths` name the attributes that hold its head count and
    its inner width.
    """
    from .encoder.inspect.plans import PLANS, Plan

    if not isinstance(class_name, str) or isinstance(widths, str):
        raise TypeError("register_plan() takes the name of a class, and widths as a tuple of names")
    PLANS[class_name] = Plan(tower, heads, tuple(widths))


def _log_record(record: _records.Record) -> None:
    if isinstance(record, (_records.TowerPlan, _records.Fallback)):
        _registry.note(record.owner, record.describe())
    elif isinstance(record, _records.ModelBuilt):
        _log().info("%s", record.describe())


_events.readers["log and status"] = _log_record
_events.readers["metrics"] = _tally.add
_registry.declare(_PATCHES)
try:
    install()
except _settings.SettingError:
    if sys.argv[:1] != ["-m"]:  # `python -m vlm_tp_patch` reports it without a traceback
        raise
