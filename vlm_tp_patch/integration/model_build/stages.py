"""The one wrapper of vLLM's `initialize_model`, and the order of the patches that run inside it.

A patch adds a stage by `add_stage`, and is named in `ORDER`. A stage calls `proceed()` to run the stages after it and
then vLLM's function, so it can act before and after the model is built, or build it more than once.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property, partial
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from ...context import scoped
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ..compat.config_view import VllmConfigView
from ..compat.introspection import arguments
from . import rebuild

# Outermost first: each stage encloses those below it.
ORDER = (
    "metrics-worker",  # opens the counter file before anything is recorded, and times the finished encoder
    "load-check",  # brings an error in any stage below to all ranks, and may run them again as stock
    "act-order-check",  # validates the finished model's quantized kernels
    "head-padding-build",  # hands the padded config to the stages below, so that all their builds agree
    "fast-kernels",  # wraps the encoder of the model that own-towers has settled on
    "own-towers",  # innermost, since it runs the model's constructor several times
)


class ModelBuild:
    """One call of `initialize_model`.

    The arguments are parsed on first use, so that an error in parsing falls under the asking stage's own fallback.
    """

    def __init__(self, loader: ModuleType, function: Callable[..., nn.Module], args: Any, kwargs: Any) -> None:
        self.loader, self._function, self._args, self._kwargs = loader, function, args, kwargs

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return arguments(self._function, *self._args, **self._kwargs)

    @cached_property
    def config(self) -> VllmConfigView:
        """The engine's config. Old releases pass the parts of a VllmConfig one by one."""
        return VllmConfigView(self._arguments.get("vllm_config") or SimpleNamespace(**self._arguments))

    @property
    def model_config(self) -> Any:
        """The ModelConfig of the model being built. A draft model's is not the one in `config`."""
        return self._arguments.get("model_config") or self._arguments["vllm_config"].model_config

    @cached_property
    def model_class(self) -> type:
        """The class to build. Finding it imports its module, which applies that model's patches."""
        return self._arguments.get("model_class") or self.loader.get_model_architecture(self.model_config)[0]

    def with_configs(self, **parts: Any) -> ModelBuild:
        """Return the same call with other parts of a VllmConfig, such as `model_config`. The engine's stays."""
        call = inspect.signature(self._function).bind(*self._args, **self._kwargs)
        call.arguments.update({name: part for name, part in parts.items() if name in call.arguments})
        if "vllm_config" in call.arguments:
            call.arguments["vllm_config"] = copy.copy(call.arguments["vllm_config"])
            vars(call.arguments["vllm_config"]).update(parts)
        return ModelBuild(self.loader, self._function, call.args, call.kwargs)

    def call_vllm(self) -> nn.Module:
        return self._function(*self._args, **self._kwargs)


Proceed = Callable[..., nn.Module]  # `proceed()`, or `proceed(changed_build)`
Stage = Callable[[ModelBuild, Proceed], nn.Module]

_stages: dict[str, Stage] = {}  # of the patches that are in force
_wrapped_by: dict[Edits, Edits] = {}  # `registry.lasting`, which is new after each uninstall -> the first patch
_order: ContextVar[tuple[str, ...]] = ContextVar("the stages that a build runs", default=ORDER)


def add_stage(loader: ModuleType, edits: Edits, stage: Stage, optional: bool = False) -> None:
    """Run `stage` in every model build until the patch that owns `edits` is rolled back.

    An `optional` stage only saves time: if a build fails under it, all ranks build the model again without it.
    """
    if edits.owner not in ORDER:
        raise ValueError(f"{edits.owner} has no place in the order of the model-building stages")
    name = function_name(loader)
    need(loader, name)
    need(loader, "get_model_architecture")

    def optional_stage(build: ModelBuild, proceed: Proceed) -> nn.Module:
        return rebuild.optional(edits, partial(stage, build))(proceed)

    def initialize_model(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        return _run_stages(_order.get(), ModelBuild(loader, original, args, kwargs))

    edits.set_item(_stages, edits.owner, optional_stage if optional else stage)
    if _wrapped_by.setdefault(registry.lasting, edits) is edits:  # atomic, so only one thread wraps
        registry.lasting.wrap(loader, name, initialize_model)  # it outlasts the rollback of any one patch


def without_stages() -> AbstractContextManager[None]:
    """Leave every stage out of the builds in this block, such as that of a language model inside another model."""
    return scoped(_order, ())


def function_name(loader: ModuleType) -> str:
    """Return this release's name for the function that calls a model's constructor."""
    return "initialize_model" if hasattr(loader, "initialize_model") else "_initialize_model"


def _run_stages(names: tuple[str, ...], build: ModelBuild) -> nn.Module:
    """Run the stages `names`, and vLLM's function inside them."""
    if not names:
        return build.call_vllm()

    def proceed(next_build: ModelBuild = build) -> nn.Module:
        return _run_stages(names[1:], next_build)

    stage = _stages.get(names[0])  # looked up only now, since an outer stage may have rolled it back
    return stage(build, proceed) if stage else proceed()
