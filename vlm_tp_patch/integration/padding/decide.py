"""Pads the head counts while vLLM checks its configuration. The plan travels with it; the model's own config stays."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ...patching.edits import Edits, need
from ...patching.patch import Absent, UnsupportedTarget
from ..compat.config_view import VllmConfigView
from ..compat.introspection import lookup
from . import counts, heads, refusal
from .counts import HEAD_PLAN
from .refusal import Refusal

PATCH = "head-padding"
PER_RANK = ("get_num_attention_heads", "get_num_kv_heads")  # methods of vLLM's ModelConfig


class HeadPlan(NamedTuple):
    tp_size: int
    changes: counts.Changes
    per_rank: dict[str, int]  # what each method in PER_RANK returns


def apply(module: ModuleType, edits: Edits) -> None:
    engine_config = need(module, "VllmConfig", "EngineConfig")
    model_config = need(sys.modules.get("vllm.config.model", module), "ModelConfig")

    def decide(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        with edits.fall_back_on_error(Refusal):
            _decide(config)
        return original(config, *args, **kwargs)

    def as_if_padded(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        plan = head_plan_of(config)
        return original(counts.padded(config, plan.changes) if plan else config, *args, **kwargs)

    def count_for_a_rank(method: str) -> Callable[..., int]:
        def count(original: Callable[..., int], config: Any, *args: Any, **kwargs: Any) -> int:
            plan = head_plan_of(config)
            return plan.per_rank[method] if plan else original(config, *args, **kwargs)

        return count

    edits.wrap(engine_config, "__post_init__", decide)
    edits.wrap(model_config, "verify_with_parallel_config", as_if_padded)
    for method in PER_RANK:
        edits.wrap(model_config, method, count_for_a_rank(method))


def apply_to_state(module: ModuleType, edits: Edits) -> None:
    """Size linear attention's state cache for the padded heads. The engine asks with the checkpoint's counts."""
    calculator, method = getattr(module, "MambaStateShapeCalculator", None), "gated_delta_net_state_shape"
    if not hasattr(calculator, method):
        raise Absent("this vLLM has no linear attention by gated delta nets")
    parameters = ("num_k_heads", "num_v_heads", "tp_world_size")
    if not set(parameters) <= inspect.signature(getattr(calculator, method)).parameters.keys():
        raise UnsupportedTarget(f"{method} does not take {', '.join(parameters)}")

    def state_shape(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.update(zip(parameters, heads.linear_heads(*(call.arguments[name] for name in parameters))))
        return original(*call.args, **call.kwargs)

    edits.wrap(calculator, method, state_shape)


def head_plan_of(model_config: Any) -> HeadPlan | None:
    return getattr(model_config, HEAD_PLAN, None)


def needs_padding_to_pass(model_config: Any, size: int) -> bool:
    """Return whether vLLM refuses this configuration. Only a build shows whether it shards the other counts."""
    return any(count % size for count in counts.values(model_config.hf_text_config, counts.QUERIES))


def _decide(config: Any) -> None:
    model, size = config.model_config, config.parallel_config.tensor_parallel_size
    if model is None or lookup(head_plan_of(model), "tp_size") == size:  # vLLM checks a configuration more than once
        return
    vars(model).pop(HEAD_PLAN, None)
    changes = counts.pad_heads(model.hf_text_config, size) if size > 1 else {}
    if not changes:
        return
    if reason := refusal.obstacle(VllmConfigView(config), model, changes):
        if needs_padding_to_pass(model, size) or counts.LINEAR_KEYS in changes:
            fault = refusal.does_not_divide(size, refusal.heads_at_fault(model, size))
            raise Refusal.of(model, fault, reason, refusal.sizes_that_divide(model))
        return
    padded = counts.padded(model, changes)
    per_rank = {method: getattr(padded, method)(config.parallel_config) for method in PER_RANK}
    setattr(model, HEAD_PLAN, HeadPlan(size, changes, per_rank))
