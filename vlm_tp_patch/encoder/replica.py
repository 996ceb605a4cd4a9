"""A TP=1 copy of towers that vLLM has sharded, with which one rank can encode items without its peers.

The replica lives beside vLLM's shard and outside the model's tree, so whatever saves or loads the model sees stock's
layout. It owns only the weights that are sharded. All other tensors, and the hooks, are the original's own objects.

A stale replica would be a wrong answer, and weights can be written in many ways. So no write has to announce itself:

| What has changed | Noticed by | Then |
| --- | --- | --- |
| the values of a parameter | a checksum, in every call | the weights are gathered again, and the call is repeated |
| an attribute, or which object a parameter is | a ModuleGuard, before every call | the modules are copied again |
| which layers the tower has | the same | the replica is not used |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..distributed.group import Group
from ..distributed.sync import Unsupported
from .module_copy import Copies, copy_modules
from .overrides import Override, apply_overrides
from .unshard import FullWeights, Shard
from .validate.checksum import checksum
from .validate.guard import ModuleGuard


class NativeTower(NamedTuple):
    """A tower on this rank, and how it differs from the one that vLLM builds at TP=1."""

    module: nn.Module
    settings: Sequence[Override] = ()  # head counts, widths and `tp_size`, with their values at TP=1
    shards: Sequence[Shard] = ()


class Kernels(Protocol):
    def in_force(self) -> AbstractContextManager[None]: ...


class Replica:
    def __init__(self, group: Group, towers: Mapping[str, NativeTower]) -> None:
        self.group, self.towers = group, {name: tower.module for name, tower in towers.items()}
        self.weights = FullWeights(group, [shard for tower in towers.values() for shard in tower.shards])
        self.make_kernels: Callable[[nn.Module], Kernels] | None = None  # set by the patch that has fast kernels
        self.kernels: Kernels | None = None
        self._settings = [setting for tower in towers.values() for setting in tower.settings]
        self._root = nn.ModuleList(self.towers.values())
        self._layers = self._structure()
        self._guard = ModuleGuard(self._root)
        self._copies: Copies = {}
        self._parameters: list[tuple[dict[str, Any], str]] = []
        self._checksum: torch.Tensor | None = None  # of this rank's parameters, when the replica was filled
        self.is_filled = False  # the same on all ranks. Once it is False, the next `fill` writes into the same memory

    def fill(self) -> bool:
        """Gather the full weights. Return whether this rank's have changed since the last time. Every rank calls it."""
        self.weights.gather()
        self._parameters = [(m._parameters, name) for m in self._root.modules() for name in m._parameters]
        previous, self._checksum, self.is_filled = self._checksum, self._current_checksum(), True
        return previous is not None and not torch.equal(previous, self._checksum)

    def start_staleness_check(self) -> Callable[[], bool]:
        """Queue a checksum of this rank's parameters. The function returns whether they have changed since `fill`."""
        current, filled = self._current_checksum(), self._checksum
        if filled is None or current.shape != filled.shape:
            return lambda: True
        differs = (current != filled).any().to("cpu", non_blocking=current.is_cuda)
        done = torch.cuda.current_stream().record_event() if current.is_cuda else None

        def is_stale() -> bool:
            if done:
                done.synchronize()  # not the stream, on which the encoder is still running
            return bool(differs)

        return is_stale

    def release(self) -> None:
        """Free the replica until the next `fill`. Its CUDA graphs are not captured again. Every rank calls it."""
        self.is_filled, self._copies, self.kernels = False, {}, None
        self.weights.free()

    def modules(self) -> Copies:
        """Return the replica of each module in the towers, after `fill`. Raises Unsupported if layers differ."""
        if not self._copies or self._guard.has_changed():
            if self._structure() != self._layers:
                raise Unsupported("the tower has other layers than when it was built")
            copies = copy_modules(self._root.modules(), self._copies)
            apply_overrides(setting._replace(owner=copies[setting.owner]) for setting in self._settings)
            for (layer, name), weight in self.weights.tensors.items():
                copies[layer]._parameters[name] = weight  # type: ignore[assignment]
            for tower in map(copies.__getitem__, self.towers.values()):
                apply_overrides([Override(tower, "forward", SingleRankForward(self.group, tower.forward))])
            if self.make_kernels and not self._copies:
                self.kernels = self.make_kernels(copies[self._root])
            self._copies = copies
            self._guard.snapshot()
        return self._copies

    @contextmanager
    def in_place_of_towers(self, model: nn.Module) -> Iterator[nn.Module]:
        """Yield a shallow copy of `model` whose towers are the replica's. `model` itself is not touched."""
        copies = self.modules()
        paths = {name.rsplit(".", depth)[0] for name in self.towers for depth in range(1, name.count(".") + 1)}
        parents = copy_modules([model, *map(model.get_submodule, paths)])
        for parent in parents.values():
            parent._modules.update({name: copies[child] for name, child in parent._modules.items() if child in copies})
        with self.fast_kernels():
            yield parents[model]

    def fast_kernels(self) -> AbstractContextManager[None]:
        """Enclose a call of the replica's modules."""
        return self.kernels.in_force() if self.kernels else nullcontext()

    def _current_checksum(self) -> torch.Tensor:
        return checksum(table[name] for table, name in self._parameters if table.get(name) is not None)

    def _structure(self) -> list[tuple[nn.Module, type]]:
        return [(module, type(module)) for module in self._root.modules()]


class SingleRankForward:
    """Overrides the forward of a tower that was built for one rank, so that its code finds a TP group of one."""

    def __init__(self, group: Group, forward: Callable[..., Any]) -> None:
        self.group, self.__wrapped__ = group, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.group.as_single_rank():
            return self.__wrapped__(*args, **kwargs)
