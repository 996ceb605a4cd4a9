"""torchvision's `ToTensor` and `Normalize` in one pass: an 8-bit channel has only 256 values, so they are looked up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from . import arrays
from .threads import Threads

PLANES = np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, 2)
LEAST_PIXELS = 1 << 15


def has_hooks(step: torch.nn.Module) -> bool:
    return bool(step._forward_hooks or step._forward_pre_hooks or "forward" in vars(step))


def can_look_up(image: Any) -> bool:
    return type(image) is Image.Image and image.mode == "RGB" and image.width * image.height >= LEAST_PIXELS


def look_up(threads: Threads, steps: Sequence[Any], image: Image.Image) -> torch.Tensor | None:
    """The steps themselves make the table."""
    if any(torch.as_tensor(values).dim() > 1 for values in (steps[1].mean, steps[1].std)):  # one for each pixel
        return None
    table: Any = Image.fromarray(PLANES)
    for step in steps:
        table = step(table)
    if table.dtype != torch.float32 or table.shape != (3, 1, 256) or table.requires_grad or not table.is_cpu:
        return None
    values, pixels, out = table.numpy()[:, 0], np.asarray(image), arrays.empty((3, *image.size[::-1]), np.float32)

    def work(channels: slice) -> None:
        for channel in range(3)[channels]:
            np.take(values[channel], pixels[..., channel], out=out[channel], mode="wrap")  # "raise" would buffer

    threads.divide(3, 3 if threads.count > 2 else 1, work)
    return torch.from_numpy(out)
