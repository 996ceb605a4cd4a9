"""Vision-language models on the Transformers backend of releases where it serves text only."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ...patching.modules import MODELS, registered_classes, source_path
from ...patching.patch import Absent, NotNeeded, UnsupportedTarget

ARCHITECTURE = "TransformersVisionLanguageModel"
BACKEND = f"{MODELS}.transformers"
TEXT_ONLY_CLASSES = {"TransformersModel", "TransformersForCausalLM"}
OLD_PROCESSOR_API = "vllm.multimodal.profiling"  # our processor is built on it


def is_needed() -> bool:
    """Return whether the backend is an old one that serves text only. Ask once vLLM's registry is imported."""
    classes = _backend_classes()
    return bool(classes) and classes <= TEXT_ONLY_CLASSES and source_path(OLD_PROCESSOR_API) is not None


def _backend_classes() -> set[str]:
    return {name for name, module in registered_classes().items() if f"{module}.".startswith(f"{BACKEND}.")}


def _check() -> None:
    classes = _backend_classes()
    if any("multimodal" in name.lower() for name in classes):
        raise NotNeeded("the backend serves images itself")
    if source_path(BACKEND) is None and "TransformersForCausalLM" not in registered_classes():
        raise Absent("this vLLM has no Transformers backend")
    if not is_needed():
        raise UnsupportedTarget("it is not known whether this Transformers backend serves images")
    if "TransformersForCausalLM" not in classes:
        raise UnsupportedTarget("this Transformers backend is too old: it has no TransformersForCausalLM")


def register(module: ModuleType, edits: Edits) -> None:
    _check()
    lazy = need(module, "_LazyRegisteredModel")(f"{__name__}.model", ARCHITECTURE)
    edits.set_item(need(module, "ModelRegistry").models, ARCHITECTURE, lazy)


def _needs_our_class(config: Any, names: list[str]) -> bool:
    if not names or ARCHITECTURE in names or getattr(config.hf_config, "vision_config", None) is None:
        return False
    wanted = getattr(config.model_impl, "value", config.model_impl)
    is_native = not set(names).isdisjoint(config.registry.get_supported_archs())
    return wanted == "transformers" or (wanted == "auto" and not is_native)


def resolve(module: ModuleType, edits: Edits) -> None:
    """Decide which configs get our model class. vLLM asks for `architectures` before all else."""
    _check()

    def architectures(original: Callable[[Any], list[str]], config: Any) -> list[str]:
        names = original(config)
        is_ours = False
        with edits.fall_back_on_error():
            is_ours = _needs_our_class(config, names)
        if is_ours:
            from .support import check

            check(config.hf_config)
            config.hf_config.architectures = [ARCHITECTURE]
            config.model_impl = "auto"  # or the loader would look our class up in transformers
            return original(config)
        return names

    edits.wrap(need(module, "ModelConfig"), "architectures", architectures)
