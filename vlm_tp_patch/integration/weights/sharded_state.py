"""Guards vLLM's model loaders, present and future: one rank's tensors are saved and read only in stock's layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ..compat import weight_paths
from ..compat.introspection import arguments
from . import layout


def sharded_state(package: ModuleType, edits: Edits) -> None:
    base = need(package, "BaseModelLoader")
    save, load_in_place = (layout.checking(edits, check) for check in (_check_saving, _check_loading_in_place))

    def guard(loader_class: Any) -> None:
        guards: dict[str, Any] = {"save_model": save, "load_weights": load_in_place}
        guards["load_model"] = partial(_build_and_load, edits)
        if loader_class is not base:  # the base class reloads through the weight loaders
            guards["reload_model"] = load_in_place
        for method in guards.keys() & vars(loader_class).keys():
            edits.wrap(loader_class, method, guards[method])
        for subclass in loader_class.__subclasses__():
            guard(subclass)

    def guard_when_defined(loader_class: type, **options: Any) -> None:
        super(base, loader_class).__init_subclass__(**options)
        guard(loader_class)

    guard(base)
    edits.set(base, "__init_subclass__", classmethod(guard_when_defined))
    # These two are reached without a loader.
    if hasattr(getattr(package, "tensorizer", None), "serialize_vllm_model"):
        edits.wrap(package.tensorizer, "serialize_vllm_model", save)
    if hasattr(package.utils, "_register_processed_tensors"):
        edits.wrap(package.utils, "_register_processed_tensors", _adopt_cached)


def _has_changed_model(*values: Any) -> bool:
    """Return whether a value is a model with a changed layout. vLLM may pass it in a wrapper that is no Module."""
    return any(hasattr(value, "named_parameters") and layout.is_changed(value) for value in values)


def _check_saving(*args: Any, **kwargs: Any) -> None:
    if _has_changed_model(*args, *kwargs.values()):
        raise layout.LayoutError(
            "vlm_tp_patch has split this model's vision tower, and the files would be read in stock's layout. "
            "Save it with VLM_TP_PATCH=0; it then loads with the shim on or off. "
            "(On the Transformers backend before vLLM 0.10, save it with VLM_TP_PATCH_MODE=data.)"
        )


def _build_and_load(edits: Edits, original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Build in the layout that the loader's format needs: it may not be the engine's, or no config is passed."""
    reason: str | None = "its load format could not be read"
    with edits.fall_back_on_error():
        reason = weight_paths.format_obstacle(getattr(loader, "load_config", None))
    if reason is None:
        return original(loader, *args, **kwargs)
    with weight_paths.requiring_layout(weight_paths.RequiredLayout(reason=reason)):
        return original(loader, *args, **kwargs)


def _check_loading_in_place(loader: Any, *args: Any, **kwargs: Any) -> None:
    reason = weight_paths.format_obstacle(getattr(loader, "load_config", None))
    built_for_it = weight_paths.is_layout_required()
    if reason and not built_for_it and _has_changed_model(*args, *kwargs.values()):
        raise layout.LayoutError(
            f"vlm_tp_patch has split this model's vision tower, but {reason}. Start the engine with that load "
            "format or with VLM_TP_PATCH=0, or load an ordinary checkpoint. No weight has changed."
        )


def _adopt_cached(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = arguments(original, *args, **kwargs)
    shapes = {name: tensor.shape for name, tensor in given["tensors"].items()}
    problem = layout.first_mismatch(given["model"], shapes)
    if problem:
        raise layout.LayoutError(
            f"The weight cache holds the vision tower in another layout: {problem}. vlm_tp_patch had split the tower "
            "in the process that filled the cache. Start `vllm preload` again, with VLM_TP_PATCH=0."
        )
    return original(*args, **kwargs)
