"""All-gathers tensors whose shapes and dtypes differ by rank, as one row of bytes from each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from .group import Group
from .sync import run_on_all_ranks

T = TypeVar("T")
ALIGNMENT = 16


class TensorSpec(NamedTuple):
    """What a receiver has to know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def aligned_bytes(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class RaggedLayout(NamedTuple):
    """Where each rank's tensors lie in its row."""

    specs: Sequence[Sequence[TensorSpec]]  # by rank
    device: torch.device

    @property
    def row_bytes(self) -> int:
        """The bytes that each rank sends: as many as the rank with the most."""
        return max(ALIGNMENT, *(sum(spec.aligned_bytes for spec in specs) for specs in self.specs))

    def pack(self, rank: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        row = torch.empty(self.row_bytes, dtype=torch.uint8, device=self.device)
        for view, tensor in zip(_views(row, self.specs[rank]), tensors):
            view.copy_(tensor)
        return row

    def unpack(self, rows: torch.Tensor) -> list[list[torch.Tensor]]:
        """Return each rank's tensors: views of `rows` (world_size, row_bytes), or copies if they belong on the CPU."""
        return [
            [view.cpu() if spec.on_cpu else view for view, spec in zip(_views(row, specs), specs)]
            for row, specs in zip(rows, self.specs)
        ]


def _views(row: torch.Tensor, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    views, start = [], 0
    for spec in specs:
        views.append(row[start : start + spec.nbytes].view(spec.dtype).view(spec.shape))
        start += spec.aligned_bytes
    return views


class RaggedGather:
    """One all-gather. Constructing it allocates its buffers, which can fail, so do that inside `run_on_all_ranks`."""

    def __init__(self, group: Group, layout: RaggedLayout, local: Sequence[torch.Tensor]) -> None:
        self.group, self.layout, self.row = group, layout, layout.pack(group.rank, local)
        self.rows = self.row.new_empty(group.world_size, len(self.row))

    @classmethod
    def allocate(cls, group: Group, layout: RaggedLayout, local: Sequence[torch.Tensor]) -> RaggedGather:
        return run_on_all_ranks(group, lambda: cls(group, layout, local))[0]

    def run(self, merge: Callable[[list[list[torch.Tensor]]], T]) -> T:
        """All-gather, and return `merge(each rank's tensors)`. If that fails on one rank, it raises on all."""
        self.group.all_gather_into(self.rows.view(-1), self.row)
        del self.row
        return run_on_all_ranks(self.group, lambda: merge(self.layout.unpack(self.rows)))[0]
