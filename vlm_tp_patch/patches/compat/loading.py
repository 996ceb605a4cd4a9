"""Where a release builds a model, and how it says which."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

from ...hooks.edits import need


class ModelBuilding:
    """The function in vLLM's loader that calls a model's constructor. `given` are its arguments, by name."""

    def __init__(self, loader: ModuleType) -> None:
        self.function = "initialize_model" if hasattr(loader, "initialize_model") else "_initialize_model"
        self._resolve = need(loader, "get_model_architecture")

    def config(self, given: dict[str, Any]) -> Any:
        """Old releases pass the parts of a VllmConfig one by one."""
        return given.get("vllm_config") or SimpleNamespace(**given)

    def model_class(self, given: dict[str, Any]) -> Any:
        model_config = given.get("model_config") or self.config(given).model_config
        return given.get("model_class") or self._resolve(model_config)[0]
