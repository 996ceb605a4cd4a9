"""Builds a model in the layout that its tensorizer files have.

Tensorizer puts a file's tensors in place of the parameters without a look at their shapes. Files are in stock's
layout, unless they were saved from a split tower where nothing refused that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

from torch import nn

from ...distributed.sync import run_at_startup
from ...patching.edits import Edits, need
from ...patching.registry import registry
from ..compat.introspection import arguments, lookup
from ..compat.vllm_group import VllmGroup
from ..compat.weight_paths import RequiredLayout, required_mode, requiring_layout
from ..model_build import rebuild
from . import layout

STOCK = RequiredLayout(reason="load format tensorizer holds weights in stock's layout")
LAYOUTS = (STOCK, RequiredLayout("data"), RequiredLayout("weights"))


def apply(module: ModuleType, edits: Edits) -> None:
    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = arguments(original, *args, **kwargs)
        files = lookup(given.get("self"), "tensorizer_config") or given["tensorizer_config"]
        stored = cache(partial(_stored_shapes, module, files))
        compilation = lookup(given.get("vllm_config"), "compilation_config")
        return _build_to_fit(partial(original, *args, **kwargs), stored, compilation)

    def on_meta(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep tensors real for a split's validation: older releases make every new tensor a meta tensor."""
        return nullcontext() if required_mode(None) else original(*args, **kwargs)

    if inspect.isfunction(vars(module).get("no_init_or_tensor")):
        edits.wrap(module, "no_init_or_tensor", on_meta)
    if hasattr(module, "TensorizerAgent"):
        edits.wrap(module.TensorizerAgent, "_init_model", initialize)
    else:
        edits.wrap(module, need(module, "init_tensorizer_model").__name__, initialize)


def _build_to_fit(build: Callable[[], nn.Module], stored: Callable[[], layout.Shapes], compilation: Any) -> nn.Module:
    """Build the model in the first layout that fits the files of all ranks. Stock's files cost no second build."""
    restore, problems = rebuild.checkpoint(compilation), []
    for required in LAYOUTS:
        try:
            with requiring_layout(required):
                model = build()
        except (AssertionError, ValueError) as error:
            if required is not STOCK:
                raise
            problems.append(f"it can't be built ({error})")  # as when TP does not divide the vision heads
        else:
            if not layout.vision_prefixes(model):
                return model
            problem = _mismatch_on_any_rank(model, stored)
            if problem is None:
                if required.mode:
                    registry.note("tensorizer", f"the files hold a split tower, so it is built in {required.mode} mode")
                return model
            problems.append(problem)
            del model
        restore()
    raise layout.LayoutError(
        f"These tensorizer files don't hold the vision tower in stock's layout: {problems[0]}. Nor do they fit a split "
        "that vlm_tp_patch can make with these options. Load them with the options and TP size that they were saved "
        "with, or save them again with VLM_TP_PATCH=0."
    )


def _mismatch_on_any_rank(model: nn.Module, stored: Callable[[], layout.Shapes]) -> str | None:
    what = "reading the tensorizer files' headers"
    _, mismatches = run_at_startup(VllmGroup(), lambda: layout.first_mismatch(model, stored()), lambda text: text, what)
    return next(filter(None, mismatches), None)


def _stored_shapes(module: ModuleType, files: Any) -> layout.Shapes:
    """Read the shapes from the header of this rank's file. Tensorizer has no public way to ask for them."""
    options = files._construct_tensorizer_args()
    stream_options = lookup(options, "stream_kwargs", "stream_params")
    reader_options = lookup(options, "deserialization_kwargs", "deserializer_params")
    with module.open_stream(options.tensorizer_uri, **stream_options) as stream:
        with module.TensorDeserializer(stream, **{**reader_options, "lazy_load": True}) as reader:
            return {str(entry.name): entry.shape for entry in reader._metadata.values()}
