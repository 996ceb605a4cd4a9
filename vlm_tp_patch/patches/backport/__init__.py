"""Vision-language models on the Transformers backend of releases where it serves text only."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...hooks.edits import Edits, need
from ...hooks.patch import NotNeeded, Unsupported
from ...hooks.registry import source_of

ARCHITECTURE = "TransformersVisionLanguageModel"
BACKEND = "vllm.model_executor.models.transformers"


def is_needed() -> bool:
    source = source_of(BACKEND).lower()
    return bool(source) and "multimodal" not in source


def _check() -> None:
    if not is_needed():
        raise NotNeeded(
            "the backend serves images itself" if source_of(BACKEND) else "this vLLM has no Transformers backend"
        )
    if "class TransformersForCausalLM" not in source_of(BACKEND):
        raise Unsupported("this Transformers backend is too old: it has no TransformersForCausalLM")


def register(module: ModuleType, edits: Edits) -> None:
    _check()
    lazy = need(module, "_LazyRegisteredModel")(f"{__name__}.model", ARCHITECTURE)
    edits.set_item(need(module, "ModelRegistry").models, ARCHITECTURE, lazy)


def resolve(module: ModuleType, edits: Edits) -> None:
    """The one place that decides which configs get our class. vLLM asks for `architectures` before all else."""
    _check()

    def architectures(original: Callable[[Any], list[str]], config: Any) -> list[str]:
        names = original(config)
        if not names or ARCHITECTURE in names or getattr(config.hf_config, "vision_config", None) is None:
            return names
        wanted = getattr(config.model_impl, "value", config.model_impl)
        native = not set(names).isdisjoint(config.registry.get_supported_archs())
        if wanted == "transformers" or (wanted == "auto" and not native):
            from .support import check

            check(config.hf_config)
            config.hf_config.architectures = [ARCHITECTURE]
            config.model_impl = "auto"  # or the loader would look our class up in transformers
        return original(config)

    edits.wrap(need(module, "ModelConfig"), "architectures", architectures)
