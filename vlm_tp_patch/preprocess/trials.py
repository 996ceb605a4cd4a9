"""Holds each shortcut against the installed library, on noise. Each trial says whether the bits were the same."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image

from . import pillow, tables, tensors, transforms
from .mode import STEPS, InParts
from .threads import Threads

# From 96x80. They lie on both sides of each place where a known release changes the order of its passes.
NEW_SIZES = ((90, 67), (90, 68), (101, 79), (101, 83), (96, 41), (43, 80), (17, 9), (95, 9), (40, 170))
MEAN, STD = [0.48, 0.457, 0.408], [0.2686, 0.26, 0.2757]


def _noise(*shape: int) -> np.ndarray:
    return np.frombuffer(bytearray(np.random.default_rng(0).bytes(int(np.prod(shape)))), np.uint8).reshape(shape)


def pillows_order(threads: Threads, columns_first: Callable[[pillow.Size, pillow.Size], bool]) -> bool:
    for image in map(Image.fromarray, (_noise(80, 96, 3), _noise(80, 96))):
        for size in NEW_SIZES:
            for resample in pillow.FILTERS:
                ours = pillow.resize(
                    threads, Image.Image.resize, image, size, resample, columns_first(image.size, size)
                )
                if ours.tobytes() != image.resize(size, resample).tobytes():
                    return False
    return True


def pillows_export(threads: Threads) -> bool:
    image = Image.fromarray(_noise(80, 96, 3))
    ours = pillow.export(threads, image)
    return bool({**ours, "data": bytes(ours["data"])} == image.__array_interface__)


def numpy_step(threads: Threads, name: str, stock: transforms.Step) -> bool:
    options = {"scale": 1 / 255} if name == "rescale" else {"mean": MEAN, "std": STD}
    pixels = _noise(301, 293, 3) if name == "rescale" else _noise(301, 293, 3) / np.float32(255)
    for image, layout in ((pixels, "channels_last"), (pixels.transpose(2, 0, 1), "channels_first")):
        ours = getattr(transforms, name)(threads, stock, image, **options, input_data_format=layout)
        theirs = stock(image, **options, input_data_format=layout)
        if (ours.dtype, ours.shape, ours.strides) != (theirs.dtype, theirs.shape, theirs.strides):
            return False
        if ours.tobytes() != theirs.tobytes():
            return False
    return True


def table(threads: Threads) -> bool:
    from torchvision.transforms import Normalize, ToTensor

    image, steps = Image.fromarray(_noise(211, 199, 3)), (ToTensor(), Normalize(MEAN, STD))
    ours, theirs = tables.look_up(threads, steps, image), steps[1](steps[0](image))
    return ours is not None and ours.stride() == theirs.stride() and torch.equal(ours, theirs)


def torch_steps(threads: Threads, name: str) -> bool:
    for step in {"copies": _copies, "arithmetic": _arithmetic, "torch's resize": _resizes}[name]():
        with InParts(threads, STEPS[name]) as mode:
            ours = step()
        theirs = step()
        is_alike = (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        if not (mode.taken and is_alike and torch.equal(ours, theirs)):
            return False
    return True


def _copies() -> list[Callable[[], torch.Tensor]]:
    image = torch.from_numpy(_noise(602, 588, 3)).permute(2, 0, 1)
    planes = image.contiguous()
    patches = planes.view(3, 43, 14, 42, 14).permute(1, 3, 0, 2, 4)
    return [lambda: image.contiguous(), lambda: patches.reshape(-1, 3 * 14 * 14), lambda: torch.stack([image] * 3)]


def _arithmetic() -> list[Callable[[], torch.Tensor]]:
    mean, std = (torch.tensor(values, dtype=torch.float32, device="cpu").view(3, 1, 1) for values in (MEAN, STD))
    image, interleaved = torch.from_numpy(_noise(3, 601, 587)), torch.from_numpy(_noise(601, 587, 3)).permute(2, 0, 1)
    return [
        lambda: image.float().div_(255).sub_(mean).div_(std),
        lambda: interleaved[None].float().sub(mean).div_(std),
        lambda: image.float().mul_(1 / 255).to(torch.bfloat16),
    ]


def _resizes() -> list[Callable[[], torch.Tensor]]:
    image, resize = torch.from_numpy(_noise(1, 3, 1031, 1021)), torch.nn.functional.interpolate
    filters = list(tensors.FILTERS)
    try:
        resize(image[..., :8, :8], (4, 4), mode="lanczos", antialias=True)
    except (ValueError, NotImplementedError):  # an older torch, whose error a request gets too
        filters.remove("lanczos")
    calls = (image, (50, 1019)), (image.contiguous(memory_format=torch.channels_last), (1033, 67))
    return [partial(resize, *call, mode=mode, antialias=True) for mode in filters for call in calls]
