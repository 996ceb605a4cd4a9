"""What a tower planned, what became of each of its calls, and how a request's images were prepared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, Union

# How a call is divided among the ranks.
NONE, ITEMS, TOKENS, WEIGHTS = "none", "items", "tokens", "weights"
MIXED = "mixed"  # some items by tokens, and the others shared out


class TowerPlan(NamedTuple):
    owner: str  # the patch that split the tower, or "parallelize"
    name: str
    mode: str
    ranks: int
    bytes_per_rank: int
    whole_bytes: int
    split_layers: tuple[str, ...]
    whole_layers: Mapping[str, str]  # layer -> why weights mode does not split it
    fused_blocks: int

    def describe(self) -> str:
        text = (
            f"{self.name}: {self.mode} mode on {self.ranks} rank{'s' * (self.ranks > 1)}, "
            f"{self.bytes_per_rank / 1e6:.3f} of {self.whole_bytes / 1e6:.3f} MB of weights per rank"
        )
        for reason in dict.fromkeys(self.whole_layers.values()):
            layers = [layer for layer, own in self.whole_layers.items() if own == reason]
            if len(layers) > 3:
                layers = list(dict.fromkeys(map(any_block, layers)))
            text += f"; left whole: {', '.join(layers)} ({reason})"
        return text


class CallRecord(NamedTuple):
    tower: str
    method: str
    split: str
    items: int  # 0 if they were not told apart
    own_items: int  # those that this rank worked on
    reason: str  # why the split is NONE


class Fallback(NamedTuple):
    """A shortcut that is not taken. A tower publishes each one once."""

    owner: str
    tower: str
    consequence: str
    reason: str

    def describe(self) -> str:
        return f"{self.tower}: {self.consequence}, because {self.reason}"


class Prepared(NamedTuple):
    """One request has gone through vLLM's multimodal processor."""

    threads: int
    seconds: float


Record = Union[TowerPlan, CallRecord, Fallback, Prepared]


def any_block(layer: str) -> str:
    """`blocks.7.attn` becomes `blocks.*.attn`."""
    return re.sub(r"\.\d+\b", ".*", layer)
