"""Pixels in an anonymous file, which the processes of one machine map in place of receiving them.

The file is no part of /dev/shm, whose size a container limits, and it goes with the last process that uses it.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import torch

MIN_BYTES = 1 << 20
MAX_OPEN = 128  # each takes one of the process's file descriptors
_open: weakref.WeakSet[SharedPixels] = weakref.WeakSet()


class SharedPixels:
    """Unpickles as the tensor that it was made from. It has to live until every reader has unpickled it."""

    def __init__(self, values: torch.Tensor) -> None:
        descriptor = os.memfd_create("vlm_tp_patch")
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(values.contiguous().view(-1).view(torch.uint8).numpy().data)
        self.where = (
            f"/proc/{os.getpid()}/fd/{descriptor}",
            os.fstat(descriptor).st_ino,
            tuple(values.shape),
            values.dtype,
        )

    def __reduce__(self) -> Any:
        return open_pixels, self.where


def share(values: torch.Tensor) -> SharedPixels | torch.Tensor:
    """Return `values` itself if they are small, or if too many files are open."""
    if values.is_cpu and values.nbytes >= MIN_BYTES and len(_open) < MAX_OPEN:
        with contextlib.suppress(OSError):
            _open.add(shared := SharedPixels(values))
            return shared
    return values


def open_pixels(path: str, inode: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{path} no longer holds these pixels")
        own = f"/proc/self/fd/{file.fileno()}"
        return torch.from_file(own, shared=False, size=torch.Size(shape).numel(), dtype=dtype).view(shape)
