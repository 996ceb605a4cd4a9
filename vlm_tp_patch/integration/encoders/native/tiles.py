"""Offers the tiles or frames in a tower's call for sharing. No contract says that they are independent, so it tries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ....distributed.group import Group
from ....distributed.sync import Unsupported, cause, is_on_local_shard
from ....encoder import pytree
from ....encoder.overrides import Override, overridden
from ....encoder.validate import precision
from ....encoder.validate.randomness import noise
from .batch import Batch

Share = Callable[[Batch], "list[torch.Tensor] | str"]  # or why not
MOST_CHANNELS = 4
MOST_KINDS = 16  # each has a trial, which costs more than a call gains


class Tiles:
    def __init__(self, group: Group, towers: Mapping[str, nn.Module], share: Share) -> None:
        self._ranks, self._towers, self._share = group, towers, share
        self.output_bytes = 0  # of the largest watched call that could be shared
        self._is_common: dict[str, bool] = {}  # by modality: whether all ranks give the towers the same tiles
        self._axes: dict[str, Sequence[int]] = {}  # by kind: those of a tile's features, from the outermost in memory
        self._independent: set[str] = set()
        self._is_busy = False

    @contextmanager
    def watched(self, modality: str) -> Iterator[None]:
        """Around a modality's first unshared call. A model that deals tiles out itself gathers outside its towers."""
        if modality in self._is_common:
            yield
            return
        outside, sizes = [], [0]

        def forward(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with overridden([Override(self, "_is_busy", True)]):
                output = stock(*args, **kwargs)
            if _pictures([*args, *kwargs.values()]) is not None and torch.is_tensor(output):
                sizes.append(output.nbytes)
            return output

        with self._leading_to(forward), self._ranks.notice_gathers(lambda: outside.append(not self._is_busy)):
            yield
        self._is_common[modality] = not any(outside)
        if not any(outside):
            self.output_bytes = max(self.output_bytes, *sizes)

    @contextmanager
    def offered(self, modality: str) -> Iterator[list[Batch]]:
        """Around a call of the encoder that all ranks make. Yields the batches that have been shared."""
        shared: list[Batch] = []

        def forward(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batch = None if self._is_busy else self._batch(modality, name, args, kwargs)
            if batch is not None:
                with overridden([Override(self, "_is_busy", True)]):
                    outputs = self._share(batch)
                if not isinstance(outputs, str) and len({own.shape for own in outputs}) == 1:
                    shared.append(batch)
                    return _stacked(outputs, self._axes[batch.kind] or range(outputs[0].dim()))
            return stock(*args, **kwargs)

        with self._leading_to(forward) if self._is_common.get(modality) else nullcontext():
            yield shared

    def _leading_to(self, forward: Callable[..., Any]) -> AbstractContextManager[None]:
        return overridden(
            [Override(t, "forward", partial(forward, name, t.forward)) for name, t in self._towers.items()]
        )

    def _batch(self, modality: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch | None:
        pixels = _pictures([*args, *kwargs.values()])
        if pixels is None or len(pixels) < 2:
            return None
        form = {key: "tensor" if torch.is_tensor(own) else own for key, own in (*enumerate(args), *kwargs.items())}
        kind = f"{modality} call of {name}" + f" with {form}" * (len(form) > 1)
        if kind not in self._axes and len(self._axes) >= MOST_KINDS:
            return None
        self._axes.setdefault(kind, ())

        def run(numbers: list[int], other: int | None = None) -> torch.Tensor:
            def rows(value: Any) -> Any:
                chosen = torch.stack([value[n] for n in numbers]) if torch.is_tensor(value) else value
                if value is pixels and other is not None:
                    chosen[other] = 3 * noise(chosen.shape[1:], chosen.dtype, chosen.device)
                return chosen

            try:
                output = self._towers[name].forward(*map(rows, args), **{key: rows(own) for key, own in kwargs.items()})
            except Exception as error:
                if not is_on_local_shard():
                    raise
                raise Unsupported(f"a share of its tiles raised {cause(error)}".partition("\n")[0]) from None
            if not _has_rows(output, len(numbers)):
                raise Unsupported("it does not return one tensor with a row for each tile")
            if not is_on_local_shard():  # stock's way, on all ranks
                self._axes[kind] = self._axes[kind] or output[0].dim_order()
            return output

        def encode(numbers: list[int]) -> Sequence[torch.Tensor]:
            if is_on_local_shard() and kind not in self._independent:
                # The same kernels have to give the same bits. NaN would not do: FlashAttention reads past a tile's end.
                twice = run(numbers[:1] * 2)
                is_unmoved = all(torch.equal(run(numbers[:1] * 2, other=1 - n)[n], twice[n]) for n in (0, 1))
                exact = precision.in_float32(lambda: run(numbers[:1] * 2), [self._towers[name]], twice)
                if not (is_unmoved and precision.is_same_result(twice[1], twice[0], exact[0])):
                    raise Unsupported("a tile's features depend on the other tiles, or on its place")
                self._independent.add(kind)
            return run(numbers).unbind()

        return Batch(modality, kind, [pixels[0].numel()] * len(pixels), encode, pixels.device, [*range(len(pixels))])


def _pictures(values: Sequence[Any]) -> torch.Tensor | None:
    """If a call takes a stack of them, and beside it only tensors with a row for each and constants for all."""
    pixels = next(iter(pytree.tensors(values)), torch.empty(0))
    if pixels.dim() != 4 or pixels.shape[1] > MOST_CHANNELS or not pixels.is_floating_point():
        return None

    def is_for_all(value: Any) -> bool:
        is_for_each = isinstance(value, (list, tuple)) and len(value) == len(pixels)
        return not is_for_each and all(map(pytree.is_constant, pytree.leaves(value)))

    return pixels if all(_has_rows(own, len(pixels)) or is_for_all(own) for own in values) else None


def _stacked(tiles: Sequence[torch.Tensor], axes: Sequence[int]) -> torch.Tensor:
    """The caller may take a view that only stock's order in memory allows."""
    stack = torch.stack([tile.permute(tuple(axes)) for tile in tiles])
    return stack.permute(0, *(1 + axes.index(axis) for axis in range(len(axes))))


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)
