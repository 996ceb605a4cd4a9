"""Holds a device's replay against the host's libraries, for each operation that rounds."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .. import graph, pillow
from ..graph import Node
from . import device as on_device
from . import host
from .resize_weights import PILLOW, SUPPORT, TORCH

SHAPE, NEW_SIZES = (83, 101, 3), ((29, 97), (171, 47), (70, 330))
OPERANDS = 255.0, 1 / 255, 0.48145466, 0.26862954, 122.77094, 68.50053


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(x.cpu().contiguous().reshape(-1).view(torch.uint8) for x in (a, b)))


def mismatch(device: torch.device) -> str:
    """Return the name of an operation that gives other bits on `device`, or an empty string."""
    pixels = graph.source(0, SHAPE)
    known = {pixels: torch.from_numpy(pillow.noise(*SHAPE))}
    for name, root in _cases(pixels):
        if not same_bits(on_device.replay(root, known, device), host.compute([root], known)[0]):
            return name
    return ""


def _cases(pixels: Node) -> Iterator[tuple[str, Node]]:
    for library in PILLOW, TORCH:
        for kernel in SUPPORT:
            if library == PILLOW or hasattr(torch.ops.aten, f"_upsample_{kernel}2d_aa"):
                nodes = (graph.resize(pixels, *size, library, kernel) for size in NEW_SIZES)
                yield from ((f"{library}'s {kernel} resize", node) for node in filter(on_device.can_resize, nodes))
    floats = graph.cast(pixels, torch.float32)
    for operands in (*map(torch.tensor, OPERANDS[:2]), *torch.tensor(OPERANDS).view(2, 3)):
        for op in graph.ARITHMETIC:
            result = Node(op, (floats, graph.constant(operands)), (), SHAPE, torch.float32)
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                yield f"{op} with a result in {dtype}", graph.cast(result, dtype)
