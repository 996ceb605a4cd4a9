"""What was planned for a model and its towers, what became of each call, and how images were prepared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, Union

# The strategy that ran a call. The values are public, as the label `split` in logs, JSON and metrics.
UNSPLIT, DATA_PARALLEL, SEQUENCE_PARALLEL, TENSOR_PARALLEL = "none", "items", "tokens", "weights"
STOCK = "stock"  # vLLM's own code, which for a native tower is tensor parallelism
MIXED = "mixed"  # some items sequence-parallel, and the others data-parallel
# Why a call is not split, where nothing has failed.
ONE_RANK, ONE_ITEM, NO_ITEM = "it has one rank", "it has one item", "it has no item"
TOO_SLOW = "splitting it would take longer"
FIRST_CALL = "the first call of each modality runs as on stock, to measure the encoder"
# How the consequence of a Fallback ends.
RUNS_UNSPLIT, NO_SEQUENCE_PARALLELISM, NO_GRAPHS = (
    "runs unsplit",
    "runs without sequence parallelism",
    "runs without CUDA graphs",
)
ONLY_PROJECTIONS, LEFT_AS_STOCK = "shards only its projections", "is left as stock"
RUNS_AS_STOCK, NO_PADDING = "runs as on stock", "is not padded"


class ModelBuilt(NamedTuple):
    """What the shim does for a model that has just been built. The first rank publishes it."""

    model_class: str
    ranks: int
    actions: Mapping[str, str]  # patch -> what it does for this model
    why_unsplit: str  # empty if a tower is split

    def describe(self) -> str:
        text = "; ".join(self.actions.values()) or f"nothing to do, because {self.why_unsplit}"
        unsplit = f". No tower is split, because {self.why_unsplit}" if self.actions and self.why_unsplit else ""
        return f"{self.model_class} at TP={self.ranks}: {text}{unsplit}"


class TowerPlan(NamedTuple):
    owner: str  # the patch that split the tower, or "parallelize"
    name: str
    mode: str
    ranks: int
    bytes_per_rank: int
    total_bytes: int
    sharded_layers: tuple[str, ...] = ()
    replicated_layers: Mapping[str, str] = {}  # layer -> why weights mode does not shard it
    fused_blocks: int = 0

    def describe(self) -> str:
        text = (
            f"{self.name}: {self.mode} mode on {self.ranks} rank{'s' * (self.ranks > 1)}, "
            f"{self.bytes_per_rank / 1e6:.3f} of {self.total_bytes / 1e6:.3f} MB of weights per rank"
        )
        for reason in dict.fromkeys(self.replicated_layers.values()):
            layers = [layer for layer, why in self.replicated_layers.items() if why == reason]
            if len(layers) > 3:
                layers = list(dict.fromkeys(map(any_block, layers)))
            text += f"; left replicated: {', '.join(layers)} ({reason})"
        return text


class Padded(NamedTuple):
    """How a language model is padded. Each cost is the fraction that is added, over all ranks."""

    ranks: int
    changes: str
    attention: float = 0.0  # of a token's multiplications with these weights
    mlp: float = 0.0
    kv_cache: float = 0.0
    state: float = 0.0  # of linear attention

    def cost(self) -> str:
        state = f", and {self.state:.0%} to linear attention's state" if self.state else ""
        return (
            f"Over all ranks that adds {self.attention:.0%} to attention's arithmetic, {self.mlp:.0%} to the MLPs' "
            f"and {self.kv_cache:.0%} to a token's KV cache{state}"
        )

    def describe(self) -> str:
        return f"the language model is padded for TP={self.ranks}: {self.changes}. {self.cost()}"


class CallRecord(NamedTuple):
    tower: str
    method: str
    split: str
    items: int  # 0 if they were not told apart
    local_items: int  # those that this rank worked on
    reason: str  # why the split is UNSPLIT or STOCK


class EncoderRan(NamedTuple):
    """One call of a model's encoder in an engine, whether or not it was split."""

    shortcuts: frozenset[str]  # besides those that its CallRecords name


class EncoderTime(NamedTuple):
    """The time of one call in an engine, on this rank's device."""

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
    requests: int = 1  # 0 for the work that was done ahead of its turn


class TookShortcut(NamedTuple):
    """A shortcut outside the encoder's call."""

    name: str


class GaveUp(NamedTuple):
    """A patch has been rolled back, and vLLM runs without it."""

    patch: str
    state: str
    reason: str


Record = Union[ModelBuilt, TowerPlan, CallRecord, EncoderRan, EncoderTime, Fallback, Prepared, TookShortcut, GaveUp]


def summary_of(error: BaseException) -> str:
    """Return an error's type and message on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def any_block(layer: str) -> str:
    """Replace the indices in a path: `blocks.7.attn` becomes `blocks.*.attn`."""
    return re.sub(r"\.\d+\b", ".*", layer)
