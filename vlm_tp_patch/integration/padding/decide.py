"""Plans the padding while vLLM checks its configuration. The plan travels with it; the model's own config stays."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...distributed.sync import Unsupported
from ...patching.edits import Edits, need
from ...patching.patch import APPLIED, PENDING
from ...patching.registry import registry
from ..compat import weight_paths
from ..compat.introspection import lookup
from ..compat.loading import stored_names
from . import validation
from .groups import QUANTIZED_TENSORS, Groups
from .plan import PLAIN, Counts, Padding

PATCH, BUILDING = "head-padding", "head-padding-build"
PLAN, REFUSAL = "vlm_tp_patch_padding", "vlm_tp_patch_refusal"  # attributes of vLLM's ModelConfig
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


def apply(module: ModuleType, edits: Edits) -> None:
    engine_config = need(module, "VllmConfig", "EngineConfig")
    model_config = need(sys.modules.get("vllm.config.model", module), "ModelConfig")

    def decide(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        with edits.fall_back_on_error(Refusal):
            _decide(config)
        return original(config, *args, **kwargs)

    def as_if_padded(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        return original(padded(config) if padding_of(config) else config, *args, **kwargs)

    def count_for_a_rank(kind: str) -> Callable[..., int]:
        def count(original: Callable[..., int], config: Any, *args: Any, **kwargs: Any) -> int:
            if padding := padding_of(config):
                return max(1, getattr(padding.after, kind) // padding.tp_size)
            return original(config, *args, **kwargs)

        return count

    edits.wrap(engine_config, "__post_init__", decide)
    edits.wrap(model_config, "verify_with_parallel_config", as_if_padded)
    edits.wrap(model_config, "get_num_attention_heads", count_for_a_rank("heads"))
    edits.wrap(model_config, "get_num_kv_heads", count_for_a_rank("kv_heads"))


def padding_of(model_config: Any) -> Padding | None:
    return getattr(model_config, PLAN, None)


def padded(model_config: Any) -> Any:
    """Return a copy of a ModelConfig with the padded counts."""
    config = copy.copy(model_config)
    config.hf_config, config.hf_text_config = copy.deepcopy((config.hf_config, config.hf_text_config))
    getattr(config, PLAN).write_into(config.hf_text_config)
    if hasattr(config, "get_model_arch_config"):
        config.model_arch_config = config.get_model_arch_config()
    return config


def without_sizes(text: str) -> str:
    """Cut the list of sizes off a refusal. It goes by the decoder's counts, and other layers may rule some out."""
    return text.partition(SIZES_THAT_FIT)[0].rstrip()


def _decide(config: Any) -> None:
    model, size = config.model_config, config.parallel_config.tensor_parallel_size
    if model is None or lookup(padding_of(model), "tp_size") == size:  # vLLM checks a configuration more than once
        return
    vars(model).pop(PLAN, None)
    vars(model).pop(REFUSAL, None)
    counts = Counts.of(model.hf_text_config) if size > 1 else None
    if counts is None:
        return
    groups = _groups(model)
    stock_obstacle = _stock_obstacle_finder(model, counts, groups or PLAIN)
    if not stock_obstacle(size):
        return
    padding = Padding.of(counts, model.get_head_size(), size, groups or PLAIN)
    try:
        if groups is None:
            raise Unsupported("it is quantized, and not in groups of one size by AWQ, GPTQ or block FP8")
        if obstacle := padding.obstacle():
            raise Unsupported(obstacle)
        if stock_obstacle(size, padding.after):
            raise Unsupported("its quantization's groups lie across the ranks' heads")
        _check_engine(config, counts)
        validation.check(model.hf_text_config, padding)
    except Unsupported as reason:
        sizes = ", ".join(str(n) for n in LISTED_SIZES if not stock_obstacle(n))
        text = (
            f"TP={size} does not divide the language model's {stock_obstacle(size)}, and vlm_tp_patch can't pad it, "
            f"because {reason}. {SIZES_THAT_FIT} {sizes}."
        )
        if counts.heads % size:
            raise Refusal(text) from None
        setattr(model, REFUSAL, text)
        return registry.note(PATCH, text)  # only stock knows if it shards what the other counts stand for
    setattr(model, PLAN, padding)
    registry.note(PATCH, padding.describe())


def _groups(model: Any) -> Groups | None:
    if not model.quantization:
        return PLAIN
    stored = lookup(model, "hf_config.quantization_config", "hf_text_config.quantization_config")
    return Groups.of(stored, model.quantization) if isinstance(stored, dict) else None


def _stock_obstacle_finder(model: Any, before: Counts, groups: Groups) -> Callable[..., str | None]:
    """Return a function that names what stops stock at a TP size. It reads the checkpoint only if a group is cut."""
    names = functools.cache(lambda: stored_names(model))

    def is_quantized(layer: str) -> bool:
        endings = tuple(f".{layer}.{tensor}" for tensor in QUANTIZED_TENSORS)
        return not names() or any(name.endswith(endings) for name in names())

    def stock_obstacle(size: int, counts: Counts = before) -> str | None:
        if counts.indivisible(size) or groups == PLAIN:
            return counts.indivisible(size)
        cuts = {
            "o_proj": counts.cut_heads(size, model.get_head_size(), groups),
            "down_proj": counts.cut_mlp(size, groups),
        }
        return next((cut for layer, cut in cuts.items() if cut and is_quantized(layer)), None)

    return stock_obstacle


def _check_engine(config: Any, counts: Counts) -> None:
    for path, reason in NEED_STOCKS_SHAPES.items():
        if lookup(config, path):
            raise Unsupported(reason)
    if obstacle := weight_paths.format_obstacle(config.load_config):
        raise Unsupported(obstacle)
    sizes = (lookup(config.parallel_config, f"{step}_context_parallel_size") or 1 for step in ("decode", "prefill"))
    if max(sizes) > 1:
        raise Unsupported("context parallelism goes by the KV heads")
    if registry.state(BUILDING) not in (PENDING, APPLIED):
        raise Unsupported(f"the patch {BUILDING} is {registry.state(BUILDING)}")
    if counts.heads % counts.kv_heads:
        raise Unsupported("its KV heads serve different numbers of query heads")
