"""Offers the tiles or frames in a tower's call for sharing. No contract says that they are independent, so it tries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ....encoder import trees
from ....encoder.analysis import probe
from ....encoder.ranks.protocol import Indivisible, cause, is_alone
from ....encoder.swaps import swapped
from .batch import Batch

Share = Callable[[Batch], "list[torch.Tensor] | str"]  # or why not
MOST_CHANNELS = 4
TOLERANCE = 1e-3  # both sides run the same kernels


class Tiles:
    def __init__(self, towers: Mapping[str, nn.Module], share: Share) -> None:
        self._towers, self._share = towers, share
        self._independent: set[str] = set()
        self._is_busy = False

    @contextmanager
    def offered(self, modality: str) -> Iterator[list[Batch]]:
        """Around a call of the encoder that all ranks make. Yields the batches that have been shared."""
        shared: list[Batch] = []

        def forward(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batch = None if self._is_busy else self._batch(modality, name, args, kwargs)
            if batch is not None:
                with swapped([(vars(self), "_is_busy", True)]):
                    outputs = self._share(batch)
                if not isinstance(outputs, str):
                    shared.append(batch)
                    return torch.stack(outputs)
            return stock(*args, **kwargs)

        with swapped([(vars(t), "forward", partial(forward, name, t.forward)) for name, t in self._towers.items()]):
            yield shared

    def _batch(self, modality: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch | None:
        """If the call takes a stack of pictures, and beside it only constants and tensors with a row for each."""
        values = [*args, *kwargs.values()]
        pixels, *others = trees.tensors(values) or [torch.empty(0)]
        if pixels.dim() != 4 or len(pixels) < 2 or pixels.shape[1] > MOST_CHANNELS or not pixels.is_floating_point():
            return None
        if not all(_has_rows(own, len(pixels)) or all(map(trees.is_constant, trees.leaves(own))) for own in values):
            return None
        kind = f"{modality} call of {name}" + f" with {len(others) + 1} tensors" * bool(others)

        def run(numbers: list[int], spoilt: int | None = None) -> torch.Tensor:
            def rows(value: Any) -> Any:
                chosen = torch.stack([value[n] for n in numbers]) if torch.is_tensor(value) else value
                if value is pixels and spoilt is not None:
                    chosen[spoilt] = torch.nan
                return chosen

            try:
                output = self._towers[name].forward(*map(rows, args), **{key: rows(own) for key, own in kwargs.items()})
            except Exception as error:
                if not is_alone():
                    raise
                raise Indivisible(f"a share of its tiles raised {cause(error)}".partition("\n")[0]) from None
            if not _has_rows(output, len(numbers)):
                raise Indivisible("it does not return one tensor with a row for each tile")
            return output

        def encode(numbers: list[int]) -> Sequence[torch.Tensor]:
            if is_alone() and kind not in self._independent:
                # Rounding would hide a slight influence of one tile on another, but it hides no NaN.
                first, second = (run(numbers[:1] * 2, spoilt=1 - place)[place].float() for place in (0, 1))
                if not probe.same(first, second, TOLERANCE):
                    raise Indivisible("a tile's features depend on the other tiles, or on its place")
                self._independent.add(kind)
            return run(numbers).unbind()

        return Batch(modality, kind, [pixels[0].numel()] * len(pixels), encode, pixels.device, [*range(len(pixels))])


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)
