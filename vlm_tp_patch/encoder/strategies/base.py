"""The protocol by which the executor asks a strategy.

To add a strategy, implement `Strategy`, give `CostModel` its estimate and `telemetry/records.py` its label.
Then list it where its kind of batch is made, before the baseline.
The last one before that gives the reason for an unsplit call.

- a TowerBatch: `Tower._make_strategies`, and for native towers `TowerCalls._make_strategy`;
- an ItemBatch: `NativeEncoder`, and `transformers_backend.image_strategies`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ...distributed.group import Group
from ...distributed.sync import Retry, Unsupported
from ..batch import Batch
from ..cost_model import CostModels
from ..validate.cache import ValidationCache

B = TypeVar("B", bound=Batch, contravariant=True)
MAX_REMEMBERED_SHAPES = 256


class Offer(NamedTuple):
    """A strategy's offer to run one batch."""

    split: str  # the public name of the strategy, for logs and metrics
    estimate: Callable[[], float]  # its time, asked once all have offered, since one of them may add a cost model
    run: Callable[[], Any]  # it may still raise Unsupported, on all ranks
    local_items: int  # those that this rank works on
    key: Hashable = None  # under which the ValidationCache keeps a refusal by `run`
    reason: str = ""  # why the batch is not split, from a baseline that has no competitor
    is_stock: bool = False  # `run` is vLLM's own code
    shards: Sequence[Sequence[int]] = ()  # each rank's items, in a data-parallel offer


class Strategy(Protocol[B]):
    consequence: str  # of its refusal, for the log and the metrics

    def offer(self, batch: B) -> Offer:
        """Offer to run `batch`, or raise Unsupported. Every rank calls it, and has to get the same answer."""


class SharedState:
    """What steers an executor's collectives. All ranks change it together, so they always choose the same strategy."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.validations = ValidationCache(group)
        self.cost_models = CostModels(group)
        self.largest_calls: dict[str, int] = {}  # by batch name: the cost of the largest whose memory vLLM has seen

    def note_call(self, name: str, cost: int) -> bool:
        """Note a call that stock's code may run. Return whether it is larger than all of that name before it."""
        largest = self.largest_calls.get(name, 0)
        self.largest_calls[name] = max(largest, cost)
        return cost > largest


def not_applicable(reason: str) -> Unsupported:
    """Return a routine refusal of this one batch."""
    return Unsupported(reason, Retry.NEXT_CALL, quiet=True)


def remember(by_shape: dict[Hashable, Any], shape: Hashable, sent: Any) -> None:
    """Keep what a call of this `shape` has sent, which saves the next one a message. The oldest entry makes way."""
    by_shape[shape] = sent
    if len(by_shape) > MAX_REMEMBERED_SHAPES:
        del by_shape[next(iter(by_shape))]
