"""What differs among the releases' Transformers backends, from 0.10 on."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...patching.edits import need


def layer_swapping(module: ModuleType) -> tuple[type, str]:
    """Return the class and the method that swap the Hugging Face model's layers for vLLM's."""
    backend = need(module, "Base", "TransformersBase", "TransformersModel")
    return backend, need(backend, "replace_modules", "recursive_replace", "tensor_parallel").__name__


def use_vllm_convolutions(root: nn.Module) -> None:
    """Replace Conv3d layers as later releases do, to work around a PyTorch in which they are very slow."""
    replace = getattr(sys.modules.get("vllm.model_executor.models.transformers.utils"), "replace_conv_class", None)
    for parent in list(root.modules()) if replace else ():
        for name, child in list(parent.named_children()):
            if replace and isinstance(child, nn.Conv3d):
                setattr(parent, name, replace(child))


class Images(NamedTuple):
    rows: dict[str, list[int]]  # input -> how many of its rows each image has
    costs: list[int]


def images_in(inputs: dict[str, Any]) -> Images | None:
    """Return which rows of `embed_multimodal`'s inputs belong to each image, or None if that is not certain.

    The backend batches each field in one of two ways: an entry for each image, or `num_image_patches` slices for
    each, along the axis that has that many.
    """
    patches = inputs.get("num_image_patches")
    if not isinstance(patches, torch.Tensor) or inputs.get("image_embeds") is not None:
        return None
    patches_of_each = patches.flatten().tolist()
    image_count, patch_count = len(patches_of_each), sum(patches_of_each)
    if min(patches_of_each, default=0) < 1:
        return None
    rows = {}
    for name, field in inputs.items():
        if isinstance(field, (torch.Tensor, list)):
            shape = field.shape if isinstance(field, torch.Tensor) else (len(field),)
            if shape[:1] == (patch_count,):
                rows[name] = patches_of_each
            elif shape[:1] == (image_count,) and patch_count not in shape:
                rows[name] = [1] * image_count
            else:
                return None
    tokens_of_each = inputs.get("num_image_tokens", patches).flatten().tolist()
    return Images(rows, tokens_of_each)
