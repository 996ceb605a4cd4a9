"""Says why a model starts neither on stock nor padded, in the terms of its config."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...patching.patch import APPLIED, PENDING
from ...patching.registry import registry
from ..compat import weight_paths
from ..compat.config_view import VllmConfigView
from . import counts, quantization
from .heads import kv_heads_fit

BUILDING, STATE = "head-padding-build", "head-padding-state"
LISTED_SIZES = range(1, 17)
SIZES_THAT_FIT = "These TP sizes fit its counts:"
NEED_STOCKS_SHAPES = {
    "lora_config": "LoRA adapters would not fit",
    "speculative_config": "a draft model may not fit",
    "kv_transfer_config": "the KV cache is sent to other engines",
    "weight_transfer_config": "weights are sent to it in their own shapes",
    "model_share_config": "engines copy each other's weights in stock's shapes",
}


class Refusal(ValueError):
    """Neither stock nor the padding can start this model at this TP size."""

    @classmethod
    def of(cls, model_config: Any, fault: str, reason: object, sizes: Iterable[int]) -> Refusal:
        return cls(
            f"{model_config.model} does not start: {fault}, and vlm_tp_patch can't pad it, because {reason}. "
            f"{SIZES_THAT_FIT} {', '.join(map(str, sizes))}."
        )


def without_sizes(text: str) -> str:
    return text.partition(SIZES_THAT_FIT)[0].rstrip()


def obstacle(config: VllmConfigView, model_config: Any, changes: counts.Changes) -> str | None:
    """Return what rules out these changes, of all that can be told without building the model."""
    for path, reason in NEED_STOCKS_SHAPES.items():
        if config.get(path):
            return reason
    if max(config.get(f"parallel_config.{step}_context_parallel_size") or 1 for step in ("decode", "prefill")) > 1:
        return "context parallelism goes by the KV heads"
    for patch in BUILDING, *[STATE] * (counts.LINEAR_KEYS in changes):
        if registry.state(patch) not in (PENDING, APPLIED):
            return f"the patch {patch} is {registry.state(patch)}"
    if counts.QUERIES in changes or counts.KV in changes:
        if any(kind.queries % kind.kv for kind in counts.attention_heads(model_config.hf_text_config)):
            return "its KV heads serve different numbers of query heads"
        if getattr(model_config.hf_text_config, "kv_lora_rank", None):
            return "the kernels of latent attention (MLA) take only some numbers of heads"
    return weight_paths.format_obstacle(config.get("load_config")) or quantization.obstacle(model_config)


def heads_at_fault(model_config: Any, size: int) -> list[str]:
    """Name the head counts that `size` ranks can't shard."""
    config = model_config.hf_text_config
    return [
        f"{count} {label}"
        for field, label in counts.HEAD_FIELDS.items()
        for count in counts.values(config, field)
        if (not kv_heads_fit(count, size) if field == counts.KV else count % size)
    ]


def cut_heads(model_config: Any, size: int) -> list[str]:
    """Name the heads of which a rank would get part of a quantization group."""
    group, kinds = quantization.group_size(model_config), set(counts.attention_heads(model_config.hf_text_config))
    cut = (kind for kind in kinds if size > 1 and kind.queries // size * kind.width % group)
    return [f"{kind.queries} query heads of width {kind.width} into multiples of {group}" for kind in cut]


def widths_at_fault(model_config: Any, size: int, changes: counts.Changes) -> list[str]:
    groups = f" into multiples of {max(quantization.group_size(model_config), quantization.step(model_config))}"
    widths = ((field, old) for field, old, _ in counts.each(changes) if field not in counts.HEAD_FIELDS)
    return [f"{counts.label(field)} of {old}" + groups * (old % size == 0) for field, old in widths]


def does_not_divide(size: int, faults: list[str]) -> str:
    faults = list(dict.fromkeys(faults))  # a config may hold one count under two names
    listed = " or ".join(filter(None, [", ".join(faults[:-1]), faults[-1]]))
    return f"TP={size} does not divide the language model's {listed}"


def sizes_that_divide(model_config: Any) -> list[int]:
    """Return the sizes that divide every count in the config, whether or not a layer is sharded by it."""
    group = quantization.group_size(model_config)
    return [
        size
        for size in LISTED_SIZES
        if size == 1
        or not heads_at_fault(model_config, size) + cut_heads(model_config, size)
        and not counts.pad_widths(model_config.hf_text_config, size * group)
    ]
