"""Builds a model again as stock, on all ranks, if the build has failed under a patch that only saves time."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

from ...context import scoped
from ...distributed.group import Group, OutOfStep, PeerLost
from ...distributed.sync import PeerError, run_at_startup
from ...patching.edits import Edits
from ...patching.patch import FAILED, StrictError
from ...patching.registry import registry
from ...telemetry.log import log
from ...telemetry.records import summary_of

T = TypeVar("T")
SUSPECT = "vlm_tp_patch_suspect"  # an attribute of an error: the innermost optional patch that it or its cause passed
LAYER_LISTS = ("static_forward_context", "static_all_moe_layers")  # in which layers register themselves when built
_is_stock: ContextVar[bool] = ContextVar("building as stock", default=False)


def optional(edits: Edits, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a wrapper of model building as optional: it is left out of a stock build, and suspected of its errors."""

    def marked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_stock.get():
            return original(*args, **kwargs)
        try:
            return wrapper(original, *args, **kwargs)
        except Exception as error:
            vars(error).setdefault(SUSPECT, getattr(error.__context__, SUSPECT, edits.owner))
            raise

    return marked


def as_stock() -> AbstractContextManager[None]:
    return scoped(_is_stock, True)


def is_stock() -> bool:
    return _is_stock.get()


def checkpoint(compilation_config: Any) -> Callable[[], None]:
    """Return a function that frees what has been built since, so that the same layers can be built again."""
    lists = {name: getattr(compilation_config, name, None) for name in LAYER_LISTS}
    before = {name: copy.copy(layers) for name, layers in lists.items() if layers is not None}

    def restore() -> None:
        for name, layers in before.items():
            setattr(compilation_config, name, copy.copy(layers))
        gc.collect()

    return restore


def build_or_stock(group: Group, build: Callable[[], T], compilation_config: Any) -> T:
    """Return `build()`, which has to raise on all ranks or none. A patch is blamed only if the stock build works."""
    restore = checkpoint(compilation_config)
    try:
        return build()
    except (PeerLost, StrictError):
        raise
    except Exception as error:
        is_local = SUSPECT in vars(error) and not isinstance(error, PeerError)
        report = (isinstance(error, OutOfStep), vars(error)[SUSPECT], summary_of(error)) if is_local else None
        _, reports = run_at_startup(group, lambda: report, lambda sent: sent, "finding why the build failed")
        if not any(reports):
            raise
    _, patch, reason = min(filter(None, reports))  # a cause, before the ranks that it has put out of step
    restore()
    try:
        with as_stock():
            model = build()
    except Exception as error:
        if reason not in summary_of(error):
            log().warning("the model can't be built as stock, and with %s the build raised %s", patch, reason)
        raise
    registry.give_up(patch, FAILED, reason)
    return model
