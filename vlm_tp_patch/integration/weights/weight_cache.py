"""Keeps stock's layout in the daemons of `vllm preload`, whose tensors any engine may map."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ..compat.weight_paths import RequiredLayout, requiring_layout


def apply(module: ModuleType, edits: Edits) -> None:
    def get_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with requiring_layout(RequiredLayout(reason="engines read the weight cache in stock's layout")):
            return original(*args, **kwargs)

    edits.wrap(need(module, "WeightCacheDaemon"), "get_model", get_model)
