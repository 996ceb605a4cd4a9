"""Tensors of any shapes and types in one row of bytes, so that one all-gather carries them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

ALIGNMENT = 16


class Slot(NamedTuple):
    """What a receiver has to know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Slot:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stride(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class Packet(NamedTuple):
    slots: Sequence[Sequence[Slot]]  # for each rank
    device: torch.device

    @property
    def width(self) -> int:
        """The bytes that each rank sends: as many as the fullest."""
        return max(ALIGNMENT, *(sum(slot.stride for slot in slots) for slots in self.slots))

    def pack(self, rank: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        row = torch.empty(self.width, dtype=torch.uint8, device=self.device)
        for place, tensor in zip(_places(row, self.slots[rank]), tensors):
            place.copy_(tensor)
        return row

    def unpack(self, rows: torch.Tensor) -> list[list[torch.Tensor]]:
        """Each rank's tensors, as views of the gathered `rows` where they belong on that device."""
        return [
            [place.cpu() if slot.on_cpu else place for place, slot in zip(_places(row, slots), slots)]
            for row, slots in zip(rows, self.slots)
        ]


def _places(row: torch.Tensor, slots: Sequence[Slot]) -> list[torch.Tensor]:
    places, start = [], 0
    for slot in slots:
        places.append(row[start : start + slot.nbytes].view(slot.dtype).view(slot.shape))
        start += slot.stride
    return places
