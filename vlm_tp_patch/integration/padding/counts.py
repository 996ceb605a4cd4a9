"""Reads the heads and widths of a Hugging Face text config, and writes padded ones into a copy."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from ...encoder.overrides import Override
from . import heads
from .heads import Heads

Changes = dict[str, dict[int, int]]  # a field of the config -> its value, in any layer -> the padded value
QUERIES, KV = "num_attention_heads", "num_key_value_heads"
LINEAR_KEYS, LINEAR_VALUES = "linear_num_key_heads", "linear_num_value_heads"
HEAD_FIELDS = {
    QUERIES: "query heads",
    KV: "KV heads",
    LINEAR_KEYS: "linear-attention key heads",
    LINEAR_VALUES: "linear-attention value heads",
}
WIDTH_FIELD = re.compile("intermediate_size|ffn_dim|ffn_hidden_size|expert_dim|^n_inner$")
HEAD_PLAN = "vlm_tp_patch_padding"  # an attribute of vLLM's ModelConfig


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer if layers differ, and else the one for all."""
    return list(config.per_layer_config) if getattr(config, "per_layer_attributes", None) else [config]


def values(config: Any, field: str) -> list[int]:
    """Return the different counts that `field` has, in a list or from layer to layer."""
    found = (getattr(layer, field, None) for layer in layer_configs(config))
    counts = (count for value in found for count in (value if isinstance(value, (list, tuple)) else [value]))
    return list(dict.fromkeys(count for count in counts if isinstance(count, int) and count > 0))


def attention_heads(config: Any) -> list[Heads]:
    """Return the heads in each of `layer_configs`. Empty unless they are plain numbers."""
    found = []
    for layer in layer_configs(config):
        queries = getattr(layer, QUERIES, None)
        kv = getattr(layer, KV, None) or queries
        if not (isinstance(queries, int) and isinstance(kv, int) and queries > 0):
            return []
        found.append(
            Heads(queries, kv, getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 0) // queries)
        )
    return found


def pad_heads(config: Any, size: int) -> Changes:
    """Return the changes after which `size` ranks can shard all heads."""
    changes: Changes = {}
    kinds = set(attention_heads(config))
    if not all(kind.fits(size) for kind in kinds):
        changes[QUERIES], changes[KV] = heads.place(kinds, size)
    for keys, value_heads in zip(values(config, LINEAR_KEYS), values(config, LINEAR_VALUES)):
        padded = heads.linear_heads(keys, value_heads, size)
        changes[LINEAR_KEYS], changes[LINEAR_VALUES] = {keys: padded[0]}, {value_heads: padded[1]}
    return {field: new for field, new in changes.items() if any(a != b for a, b in new.items())}


def pad_widths(config: Any, step: int) -> Changes:
    """Return the changes that make each width of an MLP or an expert a multiple of `step`."""
    widths = {field: values(config, field) for field in vars(config) if WIDTH_FIELD.search(field)}
    changes = {field: {n: heads.round_up(n, step) for n in counts if n % step} for field, counts in widths.items()}
    return {field: new for field, new in changes.items() if new}


def each(changes: Changes) -> Iterator[tuple[str, int, int]]:
    """Yield each count that changes: its field, its value and its padded value."""
    return ((field, old, new) for field, counts in changes.items() for old, new in counts.items() if old != new)


def label(field: str) -> str:
    kind = "shared expert" if "share" in field else "expert" if re.search("moe|expert", field) else "MLP"
    return HEAD_FIELDS.get(field, f"{kind} width")


def describe(changes: Changes) -> str:
    return ", ".join(f"{label(field)} {old} to {new}" for field, old, new in each(changes))


def padded(model_config: Any, changes: Changes) -> Any:
    """Return a copy of vLLM's ModelConfig with these counts, and with Hugging Face configs of its own."""
    config = copy.copy(model_config)
    vars(config).pop(HEAD_PLAN, None)
    config.hf_config, config.hf_text_config = copy.deepcopy((config.hf_config, config.hf_text_config))
    write(config.hf_text_config, changes)
    if hasattr(config, "get_model_arch_config"):
        config.model_arch_config = config.get_model_arch_config()
    return config


def write(config: Any, changes: Changes) -> None:
    """Write `changes` into a text config."""
    by_layer = config.to_dict()["per_layer_config"] if getattr(config, "per_layer_attributes", None) else {}
    widths = {kind.width for kind in attention_heads(config)}
    for fields in vars(config), *by_layer.values():
        for field, counts in changes.items():
            if (name := _stored_name(config, field)) in fields:
                old = fields[name]
                fields[name] = (
                    [counts.get(n, n) for n in old] if isinstance(old, (list, tuple)) else counts.get(old, old)
                )
    if by_layer:
        config.per_layer_config = by_layer
    elif QUERIES in changes:
        count = _PaddedHeadCount(config.num_attention_heads)
        count.hidden_size, [count.head_dim] = config.hidden_size, widths
        vars(config).update({_stored_name(config, QUERIES): count, _stored_name(config, "head_dim"): count.head_dim})


def restoring(config: Any, original: Any, changes: Changes) -> list[Override]:
    """Return the overrides that give `config` the counts of `original` again, if `changes` were written into it."""
    names = [name for field in changes if (name := _stored_name(original, field)) in vars(original)]
    written = copy.deepcopy(original)
    write(written, changes)
    is_padded = all(vars(config).get(name) == vars(written)[name] for name in names)
    return [Override(config, name, vars(original)[name]) for name in names if is_padded]


def _stored_name(config: Any, field: str) -> str:
    return str(getattr(config, "attribute_map", {}).get(field, field))


class _PaddedHeadCount(int):
    """A number of heads for which `hidden_size // heads` is still the checkpoint's head width.

    Many models ignore `config.head_dim` and work it out by that division. With a hidden size of 48 and 6 heads padded
    to 8, they would build heads of width 6 for weights of width 8. In all other arithmetic this is a plain int.
    """

    hidden_size: int
    head_dim: int

    def __rfloordiv__(self, dividend: int) -> int:
        return self.head_dim if dividend == self.hidden_size else dividend // int(self)
