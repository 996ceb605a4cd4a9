"""Builds the first rank's model on the meta device, by the code that a worker runs.

Its peers are not started: they would come to the same decisions, and eight sizes would take 36 processes.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...encoder import tower_plan
from ...encoder.strategies.sequence_parallel.block import SequenceParallelBlock
from ...encoder.tower import tower_of
from ...integration.compat.loading import keep_scalars_readable
from ...integration.compat.vllm_group import VllmGroup
from ...integration.encoders.native.encoder import native_encoder_of
from ...integration.model_build import rebuild, stages
from ...integration.padding import fault, refusal
from ...integration.padding.plan import padding_of
from ...patching.edits import Edits
from ...patching.modules import target_of
from ...patching.registry import registry
from ...telemetry import events
from ...telemetry.records import (
    DATA_PARALLEL,
    SEQUENCE_PARALLEL,
    STOCK,
    TENSOR_PARALLEL,
    UNSPLIT,
    ModelBuilt,
    TowerPlan,
)
from .. import model_level, runners
from ..engine_options import refusal_text


class _Built(BaseException):
    """Carries the model out of vLLM's loader, before that looks for weights."""


def attempt(engine_args: Mapping[str, Any], size: int, patched: bool) -> dict[str, Any]:
    """Build the model at one TP size, and describe the result.

    This changes the process, so each call needs a fork of its own, in which vLLM's groups have one rank.
    """
    if not patched:
        registry.uninstall()
    records: list[Any] = []
    events.readers["plan"] = records.append
    try:
        config = runners.engine_config({**engine_args, "tensor_parallel_size": size})
        model = _on_meta(config)
    except Exception as error:
        return {"starts": False, "cause": _cause(error, size)}
    built = next((record for record in records if isinstance(record, ModelBuilt)), None)
    padded = padding_of(model)
    return {
        "starts": True,
        "cause": "",
        "model_class": type(model).__name__,
        "weight_bytes": sum(param.nbytes for param in model.parameters()),
        "padding": padded and {name: value for name, value in padded._asdict().items() if name != "ranks"},
        "patches": dict(built.actions) if built else {},
        "why_unsplit": built.why_unsplit if built else "the shim is off, or its patch load-check is",
        "towers": [
            *(_describe_split(module) for module in model.modules() if tower_of(module)),
            *(_describe(tower) for tower in getattr(native_encoder_of(model), "plans", ())),
        ],
    }


def _cause(error: Exception, size: int) -> str:
    """Return why the model does not start. The plan has a list of sizes of its own, all of which it has tried."""
    if fault.is_in_a_constructor(error) and not isinstance(error, refusal.Refusal):
        return fault.locate(error, size)
    text = refusal.without_sizes(refusal_text(error))
    return f"in the language model: {text}" if text.startswith("Total number of attention heads") else text


def _on_meta(config: Any) -> Any:
    from vllm.distributed import parallel_state

    for name, size in (("_TP", "tensor_parallel_size"), ("_PP", "pipeline_parallel_size")):
        group = copy.copy(getattr(parallel_state, name))
        group.world_size = getattr(config.parallel_config, size)
        group.ranks = list(range(group.world_size))
        setattr(parallel_state, name, group)

    depth = 0

    def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1  # a model may build its language model by the same function
        try:
            with torch.device("meta"):
                model = original(*args, **kwargs)
        finally:
            depth -= 1
        if depth == 0:
            raise _Built(model)
        return model

    loader = importlib.import_module(target_of(registry.patches["load-check"]) or "")
    edits = Edits()
    edits.set(VllmGroup, "all_gather_object", lambda self, message: [message] * self.world_size)
    edits.set(VllmGroup, "barrier", lambda *_: None)
    edits.set(tower_plan, "device_memory", lambda _: sys.maxsize)  # the report says where `auto` would differ
    edits.wrap(rebuild, "build_or_stock", _keeping_the_first_error)
    keep_scalars_readable(edits)
    edits.wrap(loader, stages.function_name(loader), build)
    try:
        with model_level.current(config):
            return model_level.get_model(config)
    except _Built as built:
        return built.args[0]


def _keeping_the_first_error(original: Callable[..., Any], group: Any, build: Callable[[], Any], *args: Any) -> Any:
    """Raise the patched build's error if the stock build after it fails too: that may be at a layer the shim mends."""
    errors: list[Exception] = []

    def recorded() -> Any:
        try:
            return build()
        except Exception as error:
            errors.append(error)
            raise

    try:
        return original(group, recorded, *args)
    except Exception as error:
        errors.append(error)
    raise errors[0]


def _describe_split(module: torch.nn.Module) -> dict[str, Any]:
    has_sequence_parallelism = any(
        isinstance(vars(inner).get("forward"), SequenceParallelBlock) for inner in module.modules()
    )
    return _describe(vars(module)["_vlm_tp_tower"].plan, has_sequence_parallelism, registry.settings.mode == "auto")


def _describe(plan: TowerPlan, has_sequence_parallelism: bool = False, goes_by_memory: bool = False) -> dict[str, Any]:
    """Return a tower's entry in the public JSON, with the splits that its calls may get.

    Validation and the cost model, which need the weights, have the last word.
    """
    if plan.sharded_layers:
        one = several = TENSOR_PARALLEL
    elif plan.mode == "auto":
        one, several = STOCK, DATA_PARALLEL
    elif plan.mode == "data" and plan.ranks > 1:
        one, several = SEQUENCE_PARALLEL if has_sequence_parallelism else UNSPLIT, DATA_PARALLEL
    else:
        one = several = UNSPLIT
    is_auto = goes_by_memory and plan.mode == "data" and plan.ranks > 1
    return {
        "name": plan.name,
        "mode": plan.mode,
        "one_item": one,
        "several_items": several,
        "bytes_per_rank": plan.bytes_per_rank,
        "whole_bytes": plan.total_bytes,
        "left_whole": dict(plan.replicated_layers),
        "weights_mode_below_bytes": round(plan.total_bytes / tower_plan.MAX_REPLICATED) if is_auto else None,
    }


def warm_up(engine_args: Mapping[str, Any]) -> None:
    """Import in the parent what every attempt would."""
    with contextlib.suppress(Exception):
        loader = importlib.import_module(target_of(registry.patches["load-check"]) or "")
        loader.get_model_architecture(runners.engine_config(engine_args).model_config)
