"""Plans the padding in a worker, from builds on the meta device. No rank talks to another here."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ...telemetry.records import Padded
from ..compat.collectives import single_rank_group
from ..compat.layers import holds_quantized, is_linear
from ..model_build.stages import ModelBuild
from . import counts, layout, quantization, trial, validation
from .counts import Changes

ATTRIBUTE = "_vlm_tp_padded"  # of a padded model: its `Padded` record
VALIDATED_WIDTHS = 128, 192  # before and after: the real ones take long, and show a fault less clearly


class Plan(NamedTuple):
    changes: Changes
    layout: layout.Layout
    cost: Padded


def padding_of(model: nn.Module) -> Padded | None:
    return vars(model).get(ATTRIBUTE)


def with_widths(build: ModelBuild, head_changes: Changes, size: int) -> Changes:
    """Add the widths that have to be padded. Each is tried unpadded: expert parallelism, for one, cuts no expert."""
    model_config = build.model_config
    widths = counts.pad_widths(model_config.hf_text_config, size * quantization.step(model_config))
    changes = {**head_changes, **widths}
    for field, by_value in widths.items():
        others = {name: value for name, value in changes.items() if name != field}
        is_plain = not model_config.quantization and not any(width % size for width in by_value)
        if is_plain or not trial.failure(build, others, size):
            changes = others
    return changes


def make(build: ModelBuild, changes: Changes, size: int, device: torch.device) -> Plan:
    """Return the validated plan for these changes, or raise Unsupported."""
    original, padded = trial.on_meta(build, {}), trial.on_meta(build, changes)
    if any(layout.is_experts(m) and not hasattr(m, "hidden_size") for m in original.modules()):
        raise Unsupported("experts on this old vLLM drop the columns that TP does not divide, without an error")
    paddings = layout.read(original, padded)
    layers = {path: original.get_submodule(path) for name in paddings for path in [name.rpartition(".")[0]]}
    group = quantization.group_size(build.model_config)
    if any(layout.expert_width(m) % group for m in layers.values() if layout.is_experts(m) and holds_quantized(m)):
        raise Unsupported("its experts do not fill whole quantization groups")
    cost = Padded(size, counts.describe(changes), **_cost(build.model_config, changes, original, padded, [*layers]))

    not_zeroed = [path for path, layer in layers.items() if _is_not_zeroed(path, layer, paddings)]
    widths = [field for field in changes if field not in counts.HEAD_FIELDS]
    if widths or build.model_config.quantization:
        before, after = ({field: dict.fromkeys(changes[field], n) for field in widths} for n in VALIDATED_WIDTHS)
        original, padded = (trial.on_meta(build, own, quantized=False) for own in (before, {**changes, **after}))
    with single_rank_group():
        validation.check(original, padded, device, not_zeroed)
    return Plan(changes, paddings, cost)


def _is_not_zeroed(path: str, layer: nn.Module, paddings: layout.Layout) -> bool:
    """Return whether no scale is padded with a layer's packed weights, in which zero bits are not the value zero."""
    padded = [param for name, param in layer.named_parameters(path, recurse=False) if name in paddings]
    return all(param.dtype == torch.int32 for param in padded)


def _cost(model_config: Any, changes: Changes, original: nn.Module, padded: nn.Module, paths: list[str]) -> Any:
    """Return the fractions that padding adds, over all ranks."""
    stacks = tuple({re.split(r"(?<=\.)\d+\.", path)[0] for path in paths})  # the lists of the decoder's layers
    before, after = (_multiplications(model, stacks) for model in (original, padded))
    kinds = counts.attention_heads(model_config.hf_text_config)
    before["kv_cache"] = sum(kind.kv * kind.width for kind in kinds)
    after["kv_cache"] = sum(changes.get(counts.KV, {}).get(kind.kv, kind.kv) * kind.width for kind in kinds)
    linear_heads = changes.get(counts.LINEAR_KEYS, {})
    before["state"], after["state"] = sum(linear_heads), sum(linear_heads.values())
    return {name: after[name] / before[name] - 1 for name in before if before[name]}


def _multiplications(model: nn.Module, stacks: tuple[str, ...]) -> Counter[str]:
    """Count those of one token with the decoder's weights, in attention and in MLPs and experts."""
    total = Counter[str]()
    for path, layer in model.named_modules():
        if not path.startswith(stacks):
            continue
        if layout.is_experts(layer):
            experts: Any = layer
            total["mlp"] += 3 * experts.top_k * experts.hidden_size * layout.expert_width(experts)
        elif is_linear(layer):
            block, (outputs, inputs) = model.get_submodule(path.rpartition(".")[0]), layout.linear_sizes(layer)
            is_attention = layout.heads_of(block) or layout.is_linear_attention(block) or "attn" in path
            total["attention" if is_attention else "mlp"] += outputs * inputs
    return total
