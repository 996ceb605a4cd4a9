"""Keeps split towers out of files that are read in stock's layout."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...hooks.edits import Edits, need


def sharded_state(module: ModuleType, edits: Edits) -> None:
    def save_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        from ...encoder.tower import tower_of

        if any(tower and tower.plan.ranks > 1 for tower in map(tower_of, model.modules())):
            raise ValueError(
                "vlm_tp_patch has split this model's vision tower, and sharded state is read in stock's layout. "
                "Save it with VLM_TP_PATCH=0; it then loads with the shim on or off."
            )
        return original(model, *args, **kwargs)

    edits.wrap(need(module, "ShardedStateLoader"), "save_model", save_model)
