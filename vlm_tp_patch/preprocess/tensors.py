"""torch's steps on large images, in parts.

Each function takes the arguments of the torch function that it stands for. It gives the same values in the same
layout, or None for a call that is left to torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from . import arrays
from .layouts import is_dense, miniature, strides_like
from .threads import Threads

LEAST = 1 << 18  # elements, for a copy that reorders them
LEAST_BYTES = 2 << 20  # of floats, for the other steps
LEAST_PIXELS, PART_PIXELS = 1 << 20, 1 << 17  # for a resize
REUSED_BYTES = 32 << 20  # glibc gives larger blocks new pages each time
FILTERS = ("bilinear", "bicubic", "lanczos")
# numpy has no bfloat16, so those values travel as integers.
CARRIERS = {torch.uint8: np.uint8, torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: np.int16}
Tensor = torch.Tensor


def is_plain(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested
    return is_dense and x.dtype in CARRIERS and not (x.requires_grad or x.is_neg())


def is_large(x: Any) -> bool:
    return type(x) is Tensor and x.numel() >= LEAST and is_plain(x)


def _array(x: Tensor) -> np.ndarray:
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).view(torch.bfloat16) if array.dtype == np.int16 else torch.from_numpy(array)


def _empty_like(result: Tensor, shape: Sequence[int]) -> np.ndarray:
    """`result` is a miniature of it."""
    return arrays.empty(shape, CARRIERS[result.dtype], strides_like(result, shape))


def _by_kernel(threads: Threads, kernel: Callable[..., Any], out: np.ndarray, *sources: np.ndarray) -> None:
    parts = arrays.parts_for(threads, max(out.nbytes, sources[0].nbytes))
    arrays.in_parts(threads, parts, lambda *own: kernel(*map(_tensor, own)), out, *sources)


def contiguous(threads: Threads, x: Tensor) -> Tensor | None:
    if not is_large(x) or x.is_contiguous():
        return None
    if threads.count == 2 and x.nbytes < REUSED_BYTES:  # glibc keeps torch's aligned blocks more often than numpy's
        out = _array(x.new_empty(x.shape))
    else:
        out = arrays.empty(x.shape, CARRIERS[x.dtype])
    arrays.in_parts(threads, arrays.parts_for(threads, out.nbytes), arrays.copy, out, _array(x))
    return _tensor(out)


def reshape(threads: Threads, x: Tensor, *shape: Any) -> Tensor | None:
    if not is_large(x) or x.is_contiguous():
        return None
    with contextlib.suppress(RuntimeError):
        x.view(*shape)
        return None  # no copy is needed
    whole = contiguous(threads, x)
    return None if whole is None else whole.reshape(*shape)


def cast(threads: Threads, x: Tensor, dtype: Any) -> Tensor | None:
    if not (isinstance(dtype, torch.dtype) and dtype in CARRIERS and dtype.is_floating_point and is_large(x)):
        return None
    if dtype == x.dtype or 4 * x.numel() < LEAST_BYTES or not is_dense(x):
        return None
    out = arrays.empty(x.shape, CARRIERS[dtype], x.stride())
    _by_kernel(threads, Tensor.copy_, out, _array(x))
    return _tensor(out)


class PartlyWritten(RuntimeError):
    """An in-place step has failed after it began to write, so torch's own can't take its place."""


def arithmetic(kernel: Callable[..., Tensor], in_place: bool) -> Callable[..., Tensor | None]:
    """For a kernel that rounds each value once, so that it does not matter where its vectors begin."""

    def run(threads: Threads, x: Tensor, other: Any) -> Tensor | None:
        if not (is_large(x) and x.dtype == torch.float32 and 4 * x.numel() >= LEAST_BYTES and is_dense(x)):
            return None
        if in_place and x.is_inference() != torch.is_inference_mode_enabled():
            return None
        is_number = type(other) in (int, float)
        if not (is_number or _is_for_each_channel(other, x)):
            return None
        values = _array(x)
        out = values if in_place else _empty_like(kernel(miniature(x), other), x.shape)
        spread = [] if is_number else [arrays.spread(_array(other), values)]
        written = []

        def compute(own: Tensor, part: Tensor, by: Any = other) -> None:
            written.append(in_place)
            kernel(part, by, out=own)

        try:
            _by_kernel(threads, compute, out, values, *spread)
        except Exception as error:
            if any(written):
                raise PartlyWritten(f"an in-place {kernel.__name__} stopped halfway") from error
            raise
        if in_place and not x.is_inference():
            torch.autograd.graph.increment_version(x)  # so that autograd still notices the change
        return x if in_place else _tensor(out)

    return run


def _is_for_each_channel(other: Any, x: Tensor) -> bool:
    if not (is_plain(other) and other.dtype == x.dtype and 0 < other.ndim <= x.ndim):
        return False
    fits = all(own in (1, size) for own, size in zip(reversed(other.shape), reversed(x.shape)))
    return fits and other.numel() <= arrays.MOST_CHANNELS


def cat(threads: Threads, tensors: Any, dim: int = 0) -> Tensor | None:
    return _join(threads, tensors, dim, torch.cat, lambda array: array)


def stack(threads: Threads, tensors: Any, dim: int = 0) -> Tensor | None:
    return _join(threads, tensors, dim, torch.stack, lambda array: array[None])


def _join(
    threads: Threads, tensors: Any, dim: int, stock: Callable[..., Tensor], as_rows: Callable[..., Any]
) -> Tensor | None:
    if dim != 0 or not isinstance(tensors, (list, tuple)) or not tensors or not is_large(tensors[0]):
        return None
    first = tensors[0]
    if not all(is_plain(x) and x.dtype == first.dtype for x in tensors):
        return None
    if any(0 < stride <= first.stride(-1) for stride in first.stride()[:-1]):  # the result may have its channels last
        is_alike = is_dense(first) and all((x.shape, x.stride()) == (first.shape, first.stride()) for x in tensors)
        if not (is_alike and stock([miniature(first)] * 2).is_contiguous()):
            return None
    sources = [as_rows(_array(x)) for x in tensors]
    if any(rows.ndim == 0 or rows.shape[1:] != sources[0].shape[1:] for rows in sources):
        return None
    if sum(rows.nbytes for rows in sources) < LEAST_BYTES:
        return None
    ends = np.cumsum([len(rows) for rows in sources])
    out = arrays.empty((int(ends[-1]), *sources[0].shape[1:]), sources[0].dtype)
    pairs, parts = list(zip(np.split(out, ends[:-1]), sources)), arrays.parts_for(threads, out.nbytes)

    def work(some: slice) -> None:
        for pair in pairs[some]:
            arrays.copy(*pair)

    if len(pairs) >= parts:
        threads.divide(len(pairs), parts, work)
    else:
        for own, rows in pairs:
            arrays.in_parts(threads, arrays.parts_for(threads, own.nbytes), arrays.copy, own, rows)
    return _tensor(out)


def zeros(threads: Threads, *size: Any, dtype: Any = None, device: Any = None) -> Tensor | None:
    shape = tuple(size[0]) if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    dtype = dtype or torch.get_default_dtype()
    if str(device) != "cpu" or dtype not in CARRIERS or not all(type(side) is int and side > 0 for side in shape):
        return None
    return _tensor(arrays.empty(shape, CARRIERS[dtype], zeroed=True)) if 4 * np.prod(shape) >= LEAST_BYTES else None


def interpolate(threads: Threads, x: Tensor, size: Any = None, **options: Any) -> Tensor | None:
    """torch resizes 8-bit images as Pillow does, rows first. It is twice as fast with the channels last."""
    is_size = isinstance(size, (tuple, list)) and len(size) == 2 and all(type(side) is int for side in size)
    if not (is_size and is_plain(x) and x.dtype == torch.uint8 and x.ndim == 4 and x.shape[1] == 3):
        return None
    if options.get("mode") not in FILTERS or not options.get("antialias") or options.get("scale_factor") is not None:
        return None
    count, _, height, width = x.shape
    if options.get("align_corners") or min(height, width, *size) < 32 or tuple(size) == (height, width):
        return None
    pixels = count * max(height * width, size[0] * size[1])
    if pixels < LEAST_PIXELS or not is_dense(x):
        return None

    def resize(out: np.ndarray, source: np.ndarray) -> None:
        strip = _channels_last(source.shape)
        arrays.copy(strip, source)
        arrays.copy(out, torch.nn.functional.interpolate(torch.from_numpy(strip), out.shape[2:], **options).numpy())

    def one_pass(out: np.ndarray, source: np.ndarray, across: int) -> None:
        before = (slice(None),) * across
        strips = max(arrays.parts_for(threads, pixels, PART_PIXELS), pixels // (8 * PART_PIXELS))
        threads.divide(out.shape[across], strips, lambda part: resize(out[(*before, part)], source[(*before, part)]))

    source = x.numpy()
    out = _empty_like(torch.nn.functional.interpolate(miniature(x), (2, 2), **options), (count, 3, *size))
    if count >= 2 * threads.count:  # frames of a video
        threads.divide(count, count, lambda frame: resize(out[frame], source[frame]))
    elif height == size[0] or width == size[1]:
        one_pass(out, source, across=2 if height == size[0] else 3)
    else:
        between = _channels_last((count, 3, height, size[1]))
        one_pass(between, source, across=2)
        one_pass(out, between, across=3)
    return torch.from_numpy(out)


def _channels_last(shape: tuple[int, ...]) -> np.ndarray:
    count, channels, height, width = shape
    return arrays.empty((count, height, width, channels), np.uint8).transpose(0, 3, 1, 2)
