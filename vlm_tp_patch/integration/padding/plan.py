"""Plans where each head and MLP column of a decoder goes, so that every rank has equally many."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Optional

import torch

from .groups import TILE, Groups

ALIGNMENT = 8  # of a rank's MLP columns, for tensor cores
PLAIN = Groups()
COUNTS = ("num_attention_heads", "num_key_value_heads", "intermediate_size")  # their names in a config
Sources = list[Optional[int]]  # for each padded row, the checkpoint's row; None for zeros


class Counts(NamedTuple):
    heads: int
    kv_heads: int
    mlp_width: int

    @classmethod
    def of(cls, config: Any) -> Counts | None:
        """Read a Hugging Face text config. Return None unless it has plain counts, the same in every layer."""
        if set(getattr(config, "per_layer_attributes", None) or ()) & {*COUNTS, "head_dim"}:
            return None
        heads, width = (getattr(config, name, None) for name in ("num_attention_heads", "intermediate_size"))
        counts: Any = heads, getattr(config, "num_key_value_heads", None) or heads, width
        return cls(*counts) if all(isinstance(count, int) and count > 0 for count in counts) else None

    def indivisible(self, size: int) -> str | None:
        """Name the count that stops stock on `size` ranks, if any. Stock repeats KV heads that divide the ranks."""
        if self.heads % size:
            return f"{self.heads} query heads"
        if self.kv_heads % size and size % self.kv_heads:
            return f"{self.kv_heads} KV heads"
        return f"MLP width of {self.mlp_width}" if self.mlp_width % size else None

    def cut_heads(self, size: int, head_dim: int, groups: Groups) -> str | None:
        """Name the heads that stop stock if attention is quantized, because a shard would cut a group."""
        queries, keys = self.heads // size * head_dim, max(1, self.kv_heads // size) * head_dim
        if size > 1 and (queries % groups.step or queries % groups.outputs):
            return f"{self.heads} query heads of width {head_dim} into multiples of {groups.step}"
        if size > 1 and keys % groups.outputs:
            return f"{self.kv_heads} KV heads of width {head_dim} into multiples of {groups.outputs}"
        return None

    def cut_mlp(self, size: int, groups: Groups) -> str | None:
        step = math.lcm(groups.step, groups.outputs)
        is_cut = size > 1 and self.mlp_width % (size * step)
        return f"MLP width of {self.mlp_width} into multiples of {step}" if is_cut else None


class Padding(NamedTuple):
    """A padding plan. Each KV head appears `repeats` times, each copy with part of its queries. The rest is zeros."""

    tp_size: int
    head_dim: int
    before: Counts
    after: Counts
    repeats: int
    groups: Groups = PLAIN

    @classmethod
    def of(cls, before: Counts, head_dim: int, size: int, groups: Groups = PLAIN) -> Padding:
        """Choose the padding with the smallest KV cache, and then the fewest query heads."""
        step = math.lcm(groups.unit, TILE) if groups.method else ALIGNMENT
        width = _round_up(before.mlp_width, size * step) if before.cut_mlp(size, groups) else before.mlp_width
        if not before._replace(mlp_width=size).indivisible(size):
            return cls(size, head_dim, before, before._replace(mlp_width=width), 1, groups)
        group, options = before.heads // before.kv_heads, []
        for repeats in range(1, group + 1):
            kv_heads = _round_up(before.kv_heads * repeats, size)
            after = Counts(kv_heads * -(-group // repeats), kv_heads, width)
            options.append(cls(size, head_dim, before, after, repeats, groups))
        return min(options, key=lambda option: (option.after.kv_heads, option.after.heads))

    @property
    def pads_heads(self) -> bool:
        return self.after[:2] != self.before[:2]

    def obstacle(self) -> str | None:
        """Return why the quantization's groups forbid this padding, if they do."""
        groups, old, new = self.groups, self.before.mlp_width, self.after.mlp_width
        if groups.is_reordered:  # a shard then has odd parts of every group, and Marlin gives some the wrong scale
            return "its quantization has activation order (desc_act), which Marlin gets wrong on a shard"
        if self.pads_heads and self.head_dim % groups.unit:
            return f"a head is not a multiple of its quantization's group size, {groups.unit}"
        if new != old and old % groups.unit:
            return f"its MLP is not a multiple of its quantization's group size, {groups.unit}"
        return None

    @property
    def kv_sources(self) -> Sources:
        heads = (place // self.repeats for place in range(self.after.kv_heads))
        return [head if head < self.before.kv_heads else None for head in heads]

    @property
    def query_sources(self) -> Sources:
        group, slots = self.before.heads // self.before.kv_heads, self.after.heads // self.after.kv_heads
        sources: Sources = []
        for place, kv_head in enumerate(self.kv_sources):
            first = place % self.repeats * slots
            sources += [
                None if kv_head is None or n >= group else kv_head * group + n for n in range(first, first + slots)
            ]
        return sources

    def length(self, counts: Counts, parts: str) -> int:
        """Count the features of `parts`, which follow each other in one weight: q, k, v for heads, m for the MLP."""
        keys = counts.kv_heads * self.head_dim
        return sum({"q": counts.heads * self.head_dim, "k": keys, "v": keys, "m": counts.mlp_width}[p] for p in parts)

    def pad(self, weight: torch.Tensor, parts: str, axis: int, features: int = 1) -> torch.Tensor:
        """Pad `weight` along `axis`, where each entry covers `features` features: packed in it, or scaled by it."""
        lengths = [self.length(self.before, part) // features for part in parts]
        if weight.shape[axis] != sum(lengths):
            raise ValueError(f"a weight of shape {tuple(weight.shape)} should be {sum(lengths)} long, by the config")
        bits = weight.view(torch.uint8) if weight.element_size() == 1 else weight  # torch can't index every FP8 type
        padded = []
        for part, rows in zip(parts, bits.movedim(axis, 0).split(lengths)):
            if part == "m":
                padded += [rows, rows.new_zeros(self.after.mlp_width // features - len(rows), *rows.shape[1:])]
            else:
                heads = rows.unflatten(0, (-1, self.head_dim // features))
                with_zeros = torch.cat([heads, torch.zeros_like(heads[:1])])
                sources = self.query_sources if part == "q" else self.kv_sources
                padded.append(with_zeros[[-1 if source is None else source for source in sources]].flatten(0, 1))
        return torch.cat(padded).view(weight.dtype).movedim(0, axis)

    def pad_stored(self, name: str, tensor: torch.Tensor, parts: str, axis: int) -> torch.Tensor:
        """Pad a layer's tensor, known by its name in the checkpoint. One that has the padded size is unchanged."""
        where, length = self.groups.feature_axis(name, axis), self.length(self.after, parts)
        if where is None or tensor.shape[where.dim] == -(-length // where.features):
            return tensor
        if name != "g_idx":
            return self.pad(tensor, parts, *where)
        return torch.arange(length, dtype=tensor.dtype, device=tensor.device) // self.groups.inputs

    def write_into(self, config: Any) -> None:
        """Write the padded counts into `config`, a copy of the text config."""
        config.intermediate_size = self.after.mlp_width
        if self.pads_heads:
            heads = _PaddedHeadCount(self.after.heads)
            heads.hidden_size, heads.head_dim = config.hidden_size, self.head_dim
            config.head_dim, config.num_key_value_heads = self.head_dim, self.after.kv_heads
            config.num_attention_heads = heads

    def changes(self) -> str:
        counts = zip(("query heads", "KV heads", "MLP width"), self.before, self.after)
        return ", ".join(f"{name} {old} to {new}" for name, old, new in counts if old != new)

    def describe(self) -> str:
        queries, keys, mlp = (new / old - 1 for old, new in zip(self.before, self.after))
        return (
            f"the language model is padded for TP={self.tp_size}: {self.changes()}. Over all ranks that adds "
            f"{queries:.0%} to attention's arithmetic, {mlp:.0%} to the MLPs' and {keys:.0%} to a token's KV cache"
        )


class _PaddedHeadCount(int):
    """A number of heads for which `hidden_size // heads` is still the checkpoint's head width.

    Many models ignore `config.head_dim` and work it out by that division. With a hidden size of 48 and 6 heads padded
    to 8, they would build heads of width 6 for weights of width 8. In all other arithmetic this is a plain int.
    """

    hidden_size: int
    head_dim: int

    def __rfloordiv__(self, dividend: int) -> int:
        return self.head_dim if dividend == self.hidden_size else dividend // int(self)


# A projection's name -> its parts, and the axis of its weight that they lie along.
PROJECTIONS = {
    **{f"{part}_proj": (part, 0) for part in "qkv"},
    "qkv_proj": ("qkv", 0),
    "o_proj": ("q", 1),
    "gate_proj": ("m", 0),
    "up_proj": ("m", 0),
    "gate_up_proj": ("mm", 0),
    "down_proj": ("m", 1),
}


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
