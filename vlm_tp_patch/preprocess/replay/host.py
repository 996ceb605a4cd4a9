"""Computes parts of a graph on the host. Pixels are resized by the library that the processor has asked for."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Union

import numpy as np
import torch
from PIL import Image

from .. import pillow, pillow_memory
from ..graph import Node, Unrecordable, in_order
from ..threads import ALONE, Threads
from .operations import evaluate
from .resize_weights import PILLOW

Source = Union[Image.Image, np.ndarray]  # a loaded RGB image, or 8-bit pixels
STRIP_BYTES = 1 << 20


def compute(
    roots: Sequence[Node], known: Mapping[Node, torch.Tensor], sources: Sequence[Source] = (), threads: Threads = ALONE
) -> list[torch.Tensor]:
    """Return contiguous values for `roots`. None shares memory with a source, which its owner may change."""
    nodes, values = in_order(roots, known.__contains__), dict[Node, Any](known)
    copied = {*roots, *(each for node in nodes if node.op != "resize" and node not in known for each in node.inputs)}
    for node in nodes:
        if node.op == "input" and node not in known:
            if not sources:
                raise Unrecordable("it reads the pixels")
            source = sources[node.args[0]]
            values[node] = torch.from_numpy(_copy(threads, source)) if node in copied else source
    results = evaluate(roots, values, torch.device("cpu"), functools.partial(_resize, threads))
    return list(map(_contiguous, results))


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    """numpy moves 8-bit channels three times as fast as torch."""
    is_planar = x.dtype == torch.uint8 and x.dim() > 2 and x.stride(-1) > 1
    return torch.from_numpy(np.ascontiguousarray(x.numpy())) if is_planar else x.contiguous()


def _copy(threads: Threads, source: Source) -> np.ndarray:
    """Most of a large copy's time goes to touching new pages, which threads can share."""
    out = np.empty((source.height, source.width, 3) if isinstance(source, Image.Image) else source.shape, np.uint8)

    def work(part: slice) -> None:
        if isinstance(source, Image.Image):
            pillow_memory.export(source, part, out[part])
        else:
            out[part] = source[part]

    threads.divide(len(out), _strips(out.nbytes // 2), work)
    return out


def _strips(nbytes: int) -> int:
    return max(1, nbytes // STRIP_BYTES)


def _resize(threads: Threads, node: Node, x: Any) -> torch.Tensor:
    (library, kernel), (height, width, _) = node.args, node.shape[-3:]
    if library == PILLOW:
        image = x if isinstance(x, Image.Image) else Image.fromarray(np.asarray(x).reshape(x.shape[-3:]))
        job = image, (width, height), Image.Resampling[kernel.upper()]
        resized = pillow.resize_in_strips(threads, Image.Image.resize, *job) or Image.Image.resize(*job)
        return torch.from_numpy(pillow_memory.export(resized)).view(node.shape)
    old_shape = node.inputs[0].shape
    if len(old_shape) > 3:
        frames = np.asarray(x).reshape(-1, *old_shape[-3:])
        out = np.empty((len(frames), *node.shape[-3:]), np.uint8)
        threads.divide(
            len(out), len(out), lambda at: np.copyto(out[at][0], _by_torch(frames[at][0], height, width, kernel))
        )
        return torch.from_numpy(out).view(node.shape)
    # torch changes the width first, and each row and channel by itself. So no copy of a whole large source is needed.
    is_padded = isinstance(x, Image.Image)
    narrow = np.empty((old_shape[0], width, 4 if is_padded else old_shape[2]), np.uint8)

    def work(rows: slice) -> None:
        strip = pillow_memory.padded(x, rows) if is_padded else np.asarray(x)[rows]
        narrow[rows] = _by_torch(strip, len(strip), width, kernel)

    threads.divide(len(narrow), _strips(node.inputs[0].nbytes), work)
    both = _by_torch(narrow, height, width, kernel)
    if not is_padded:
        return torch.from_numpy(both)
    out = np.empty(node.shape, np.uint8)
    pillow_memory.unpad(np.ascontiguousarray(both), out)
    return torch.from_numpy(out)


def _by_torch(pixels: np.ndarray, height: int, width: int, kernel: str) -> np.ndarray:
    """Resize (height, width, channels). With the channels last, torch's kernel is several times as fast."""
    if pixels.shape[:2] == (height, width):
        return pixels
    x = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(x, (height, width), mode=kernel, antialias=True)[0].permute(1, 2, 0).numpy()
