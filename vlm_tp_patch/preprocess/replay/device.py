"""Replays a graph on a GPU, with the bits that the host's libraries give."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import torch

from .. import pillow
from ..graph import Node
from .operations import evaluate, peak_bytes, upload
from .resize_weights import PILLOW, SUPPORT, weights

MAX_BYTES = 2**31 - 1  # that a replay holds at once; the kernel's offsets have 32 bits


def replay(root: Node, known: Mapping[Node, torch.Tensor], device: torch.device) -> torch.Tensor:
    on_device = {node: upload(value, device) for node, value in known.items()}
    return evaluate([root], on_device, device, _resize)[0].contiguous()


def fits(root: Node, leaves: tuple[Node, ...], room: int) -> bool:
    """Return whether replaying `root` from `leaves` never holds more than `room` bytes."""
    return root.derived(("peak", leaves), lambda: peak_bytes(root, leaves)) <= min(room, MAX_BYTES)


def can_resize(node: Node) -> bool:
    """Return whether the library's order of passes and its weights are known for these sizes."""
    passes = _passes(node) if node.args[1] in SUPPORT else None
    return passes is not None and all(weights(old, new, *node.args).is_certain for _, old, new in passes)


def _passes(node: Node) -> list[tuple[int, int, int]] | None:
    """Return each pass's axis, with its old and its new length."""
    old, new = node.inputs[0].shape, node.shape
    columns_first = node.args[0] == PILLOW and pillow.is_columns_first(old[-2:-4:-1], new[-2:-4:-1])  # type: ignore[arg-type]
    if columns_first is None:
        return None
    return [
        (axis, old[axis], new[axis]) for axis in ((-3, -2) if columns_first else (-2, -3)) if old[axis] != new[axis]
    ]


def _resize(node: Node, x: torch.Tensor) -> torch.Tensor:
    passes = _passes(node)
    if passes is None:
        raise ValueError("this worker's Pillow resizes in an unknown order")
    for axis, old, new in passes:
        x = _one_pass(x.contiguous(), axis, *_table(old, new, *node.args, x.device))  # type: ignore[call-arg]
    return x


@functools.lru_cache(128)
def _table(old: int, new: int, library: str, kernel: str, device: torch.device) -> tuple[torch.Tensor, int]:
    found = weights(old, new, library, kernel)
    return upload(torch.from_numpy(np.vstack([found.first, found.values])), device), found.bits


def _one_pass(x: torch.Tensor, axis: int, table: torch.Tensor, bits: int) -> torch.Tensor:
    if x.is_cuda:
        from .triton_resize import one_pass

        return one_pass(x, axis, table, bits)
    lines = x.movedim(axis, -1)  # the same in plain torch, so that all else can be tested without a GPU
    terms = (lines[..., (table[0] + tap).clamp(max=x.shape[axis] - 1)] * row for tap, row in enumerate(table[1:]))
    total = sum(terms, torch.tensor(1 << bits - 1, dtype=torch.int32))
    return (total >> bits).clamp(0, 255).to(torch.uint8).movedim(-1, axis)
