"""What the block graphs and the tower graphs have in common."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch


class AddressGuard:
    """Keeps alive the tensors that graphs read, since a cache may evict them, and notices if their memory moves."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._captured_at = self._addresses()

    def has_moved(self) -> bool:
        return self._addresses() != self._captured_at

    def _addresses(self) -> list[int]:
        with torch._C.DisableTorchFunction():  # vLLM's parameters would send each read through Python
            return list(map(torch.Tensor.data_ptr, self._tensors))


def weak_alias(x: torch.Tensor) -> torch.Tensor:
    """Return a view of `x` that does not own its memory, so that the graph pool can use that memory again."""
    storage = x.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


@contextmanager
def no_waiting() -> Iterator[None]:
    """Raise if the code inside reads a value back from the GPU, which a graph would freeze."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
