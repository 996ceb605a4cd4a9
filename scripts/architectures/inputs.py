"""One item's inputs as noise, for the encoders whose processors are remote code or need a special tokenizer.

Each function takes the size of an image in pixels, or of a clip in seconds.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

PATCH = 14


class Rows(NamedTuple):
    """A field that vLLM joins along its first axis. It stacks the others, or lists them."""

    tensor: torch.Tensor


def _grid(width: int, height: int, side: int = 2 * PATCH, most: int = 8) -> tuple[int, int]:
    """Rows and columns of squares."""
    return min(math.ceil(height / side), most), min(math.ceil(width / side), most)


def glm4v(*_) -> dict:
    return {"pixel_values": torch.randn(3, 56, 56)}


def kimi_vl(*size) -> dict:
    grid = 2 * torch.tensor(_grid(*size))
    return {"pixel_values": Rows(torch.randn(grid.prod(), 3, PATCH, PATCH)), "image_grid_hws": grid}


def minicpm(*size) -> dict:
    """The whole image and one slice of it."""
    grids = [_grid(*size), (4, 3)]
    slices = [torch.randn(3, PATCH, PATCH * rows * columns) for rows, columns in grids]
    return {"pixel_values": slices, "tgt_sizes": torch.tensor(grids)}


def molmo(*size) -> dict:
    crops = 1 + math.prod(_grid(*size, 224, 2))
    return {
        "images": Rows(torch.randn(crops, 16, 3 * PATCH**2)),
        "image_masks": Rows(torch.rand(crops, 16).round(decimals=1)),
        "image_input_idx": Rows(torch.randperm(4 * crops).view(crops, 4) - 1),
        "num_crops": torch.tensor(crops),
        "img_patch_id": 9,
    }


def molmo2(*size) -> dict:
    """Token 9 stands for a patch."""
    crops = 1 + math.prod(_grid(*size, 224, 2))
    return {
        "pixel_values": Rows(torch.randn(crops, 16, 3 * PATCH**2)),
        "image_token_pooling": Rows(torch.arange(16 * crops).view(-1, 4)),
        "image_num_pooled_patches": torch.tensor(4 * crops),
        "image_num_patches": torch.tensor(16 * crops),
        "image_tokens": Rows(torch.tensor([7, *[9] * 4 * crops, 8])),
        "num_image_tokens": torch.tensor(4 * crops + 2),
    }


def phi3v(*_) -> dict:
    return {"pixel_values": torch.randn(2, 3, 336, 336), "image_sizes": torch.tensor([336, 336])}


def pixtral(*size) -> dict:
    return {"images": torch.randn(3, *(2 * PATCH * count for count in _grid(*size)))}


def ultravox(seconds: float) -> dict:
    frames = min(int(100 * seconds), 3000)
    return {
        "audio_features": Rows(torch.randn(1, 80, frames)),
        "audio_lens": Rows(torch.tensor([frames])),
        "audio_token_len": Rows(torch.tensor([math.ceil(frames / 16)])),
        "audio_num_chunks": torch.tensor(1),
    }


def voxtral(seconds: float) -> dict:
    """In chunks of 2 seconds."""
    return {"audio_arrays": torch.randn(32000 * math.ceil(seconds / 2))}
