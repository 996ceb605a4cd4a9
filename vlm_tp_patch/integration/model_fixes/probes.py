"""Probes one of vLLM's methods for a fault, without its model. No process group exists yet."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ...patching.patch import UnsupportedTarget


def call(method: Callable[..., Any], model: Any, **given: Any) -> Any:
    """Call an unbound `method` on a stub of its model, with None for the arguments not given."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    return method(model, **{**dict.fromkeys(required), **given})


def crashes(method: Callable[..., Any], model: Any, **given: Any) -> bool:
    try:
        call(method, model, **given)
    except (AttributeError, TypeError, RuntimeError):
        return True
    return False


def config_argument(constructor: Callable[..., Any], hf_config: Any) -> dict[str, Any]:
    """Return the argument that gives `constructor` a Hugging Face config: bare in 0.5, later in a VllmConfig."""
    if "vllm_config" not in inspect.signature(constructor).parameters:
        return {"config": hf_config}
    model_config = SimpleNamespace(hf_config=hf_config)
    speculative_config = SimpleNamespace(draft_model_config=model_config)
    return {"vllm_config": SimpleNamespace(model_config=model_config, speculative_config=speculative_config)}


@contextmanager
def of(subject: str) -> Iterator[None]:
    """Enclose a probe. One that can't run shows nothing either way, so the patch becomes unsupported."""
    try:
        yield
    except Exception as error:
        raise UnsupportedTarget(f"{subject} has changed: {type(error).__name__}: {error}") from error
