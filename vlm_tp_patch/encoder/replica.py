"""The TP=1 weights of towers that vLLM has sharded, with which one rank can encode items without its peers.

The replica is gathered once, and lives beside vLLM's shard. It is outside the model's tree, so whatever saves or loads
the model sees stock's layout. It holds only what differs at TP=1: the sharded weights, head counts and widths.

For a call, the tower's own modules are pointed at it. A second set of modules would be wrong in ways that are hard to
see: closures and hooks that are bound to a layer would still reach the shard, and a layer's caches would fork.

A stale replica would be a wrong answer, and weights can be written in many ways. So no write has to announce itself:

| What has changed | Noticed by | Then |
| --- | --- | --- |
| a parameter's values, or the hooks | a checksum, in every call | it is gathered and validated again |
| which layers the tower has | a comparison, before every call | it is not used |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..context import scoped
from ..distributed.group import Group
from ..distributed.sync import Unsupported
from .overrides import Override, overridden
from .unshard import FullWeights, Shard
from .validate.checksum import checksum
from .validate.user_hooks import all_hook_tables, foreign_hooks

_is_encoding: ContextVar[bool] = ContextVar("the model's encoder runs on a replica", default=False)


def is_encoding_on_a_replica() -> bool:
    return _is_encoding.get()


class NativeTower(NamedTuple):
    """A tower on this rank, and how it differs from the one that vLLM builds at TP=1, if it does."""

    module: nn.Module
    settings: Sequence[Override] = ()  # head counts, widths and `tp_size`, with their values at TP=1
    shards: Sequence[Shard] = ()


class Kernels(Protocol):
    """Fast kernels and CUDA graphs for the towers at TP=1."""

    def in_force(self) -> AbstractContextManager[None]: ...

    def drop_graphs(self, reason: str) -> None: ...


class _Fingerprint(NamedTuple):
    sums: torch.Tensor  # of this rank's parameters, on their device
    hooks: list[int]


class Replica:
    def __init__(self, group: Group, towers: Mapping[str, NativeTower]) -> None:
        self.group, self.towers = group, nn.ModuleList(tower.module for tower in towers.values())
        self.weights = FullWeights(group, [shard for tower in towers.values() for shard in tower.shards])
        self.kernels: Kernels | None = None  # set by the patch that has them
        self.is_filled = False  # the same on all ranks. Once it is False, the next `fill` writes into the same memory
        self._settings = [setting for tower in towers.values() for setting in tower.settings]
        self._modules = list(self.towers.modules())
        self._children = [dict(module._modules) for module in self._modules]
        self._hook_tables = all_hook_tables(self.towers)
        self._filled_from: _Fingerprint | None = None

    def fill(self) -> bool:
        """Gather the full weights. Return whether this rank's have changed since the last time. Every rank calls it."""
        self.weights.gather()
        has_changed = self._filled_from is not None and self.start_staleness_check()()
        self._filled_from, self.is_filled = self._fingerprint(), True
        return has_changed

    def start_staleness_check(self) -> Callable[[], bool]:
        """Queue a checksum of this rank's parameters. The function returns whether they have changed since `fill`."""
        now, then = self._fingerprint(), self._filled_from
        if then is None or now.hooks != then.hooks or now.sums.shape != then.sums.shape:
            return lambda: True
        differs = (now.sums != then.sums).any().to("cpu", non_blocking=now.sums.is_cuda)
        done = torch.cuda.current_stream().record_event() if now.sums.is_cuda else None

        def is_stale() -> bool:
            if done is not None:
                done.synchronize()  # not the stream, on which the encoder is still running
            return bool(differs)

        return is_stale

    def has_other_layers(self) -> bool:
        return self._children != [module._modules for module in self._modules]

    @contextmanager
    def active(self, for_the_encoder: bool = False) -> Iterator[None]:
        """Make the towers compute as at TP=1, after `fill`. Raises Unsupported if they have other layers by now.

        `for_the_encoder`: the caller goes through the model's encoder, which applies the kernels if it needs them.
        """
        if self.has_other_layers():
            raise Unsupported("the tower has other layers than when it was built")
        weights = [Override(layer._parameters, name, full) for (layer, name), full in self.weights.tensors.items()]
        kernels = self.kernels.in_force() if self.kernels and not for_the_encoder else nullcontext()
        with overridden([*weights, *self._settings]), kernels, scoped(_is_encoding, for_the_encoder):
            forwards = [
                Override(tower, "forward", SingleRankForward(self.group, tower.forward)) for tower in self.towers
            ]
            with overridden(forwards):
                yield

    def release(self) -> None:
        """Free the weights until the next `fill`, and the CUDA graphs for good. Every rank calls it."""
        if self.weights.tensors:
            self.is_filled = False
            self.weights.free()
            if self.kernels:
                self.kernels.drop_graphs("its weights have been freed")
            torch.cuda.empty_cache()

    def _fingerprint(self) -> _Fingerprint:
        parameters = (param for module in self._modules for param in module._parameters.values() if param is not None)
        return _Fingerprint(checksum(parameters), [key for _, key in foreign_hooks(self._hook_tables)])


class SingleRankForward:
    """Overrides the forward of a tower that has its full weights, so that its code finds a TP group of one."""

    def __init__(self, group: Group, forward: Callable[..., Any]) -> None:
        self.group, self.__wrapped__ = group, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.group.as_single_rank():
            return self.__wrapped__(*args, **kwargs)
