"""A checksum of tensors that depends on every bit and its place, computed on their device without waiting for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

COLUMNS = 1021  # a prime, so that no matrix's rows line up with it
MAX_COPY_BYTES = 2**27  # the tensors are copied into tables of about this size


def checksum(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the row and column sums of the tensors' bits, as one int64 vector. There has to be at least one tensor."""
    with torch._C.DisableTorchFunction(), torch.no_grad():  # vLLM's parameters would send each step through Python
        return torch.cat([sums for chunk in _chunks(tensors) for sums in _sums(chunk)])


def _sums(chunk: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    padding = -sum(x.nbytes for x in chunk) % (8 * COLUMNS) // chunk[0].element_size()
    flat = torch._C._nn.flatten_dense_tensors([*chunk, chunk[0].new_zeros(padding)])
    table = flat.view(torch.int64).view(-1, COLUMNS)
    return table.sum(0), table.sum(1)


def _chunks(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield the tensors in lists of one dtype each."""
    chunks: dict[torch.dtype, list[torch.Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for x in tensors:
        if x.dtype in chunks and sizes[x.dtype] + x.nbytes > MAX_COPY_BYTES:
            yield chunks.pop(x.dtype)
            del sizes[x.dtype]
        chunks.setdefault(x.dtype, []).append(x)
        sizes[x.dtype] = sizes.get(x.dtype, 0) + x.nbytes
    yield from chunks.values()
