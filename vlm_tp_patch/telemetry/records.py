"""What was planned for a model and its towers, what became of each call, and how images were prepared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, Union

# How a call is divided among the ranks.
NONE, ITEMS, TOKENS, WEIGHTS = "none", "items", "tokens", "weights"
STOCK = "stock"  # as vLLM divides a tower of its own, if it does
MIXED = "mixed"  # some items by tokens, and the others shared out
# Why a call is not divided, where no shortcut has failed.
ONE_RANK, ONE_ITEM, NO_ITEM = "it has one rank", "it has one item", "it has no item"
TOO_SLOW = "dividing it would take longer"
# How the consequence of a Fallback ends.
RUNS_WHOLE, NO_SINGLE_ITEM, NO_GRAPHS = "runs whole", "divides no single item", "runs without CUDA graphs"
ONLY_PROJECTIONS, LEFT_AS_STOCK = "splits only its projections", "is left as stock"
RUNS_AS_STOCK, NO_PADDING = "runs as on stock", "is not padded"


class ModelBuilt(NamedTuple):
    """The first rank publishes it."""

    model_class: str
    ranks: int
    deeds: Mapping[str, str]  # patch -> what it does for this model
    why_unsplit: str  # empty if a tower is split

    def describe(self) -> str:
        text = "; ".join(self.deeds.values()) or f"nothing to do, because {self.why_unsplit}"
        unsplit = f". No tower is split, because {self.why_unsplit}" if self.deeds and self.why_unsplit else ""
        return f"{self.model_class} at TP={self.ranks}: {text}{unsplit}"


class TowerPlan(NamedTuple):
    owner: str  # the patch that split the tower, or "parallelize"
    name: str
    mode: str
    ranks: int
    bytes_per_rank: int
    whole_bytes: int
    split_layers: tuple[str, ...] = ()
    whole_layers: Mapping[str, str] = {}  # layer -> why weights mode does not split it
    fused_blocks: int = 0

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
    reason: str  # why the split is NONE or STOCK


class EncoderTime(NamedTuple):
    """Of one call in an engine, on this rank's device."""

    seconds: float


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


class GaveUp(NamedTuple):
    """A patch has been rolled back, and vLLM runs without it."""

    patch: str
    state: str
    reason: str


Record = Union[ModelBuilt, TowerPlan, CallRecord, EncoderTime, Fallback, Prepared, GaveUp]


def summary_of(error: BaseException) -> str:
    """Return an error's type and message on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def any_block(layer: str) -> str:
    """`blocks.7.attn` becomes `blocks.*.attn`."""
    return re.sub(r"\.\d+\b", ".*", layer)
