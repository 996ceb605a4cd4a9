"""Random weights that depend on a parameter's name alone. Each layer's own loader cuts this rank's part of them."""

from __future__ import annotations

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

FORMAT = "safetensors"  # the shim steps aside for a format that it does not know
SHAPES: dict[str, torch.Size] = {}  # those of stock on one rank, which has to load first

torch.ops._C.prepack_moe_weight = lambda *_: None  # a kernel that the stand-in lacks; no decoder is run


@register_model_loader(FORMAT)
class Loader(BaseModelLoader):
    def download_model(self, model_config):
        pass

    def load_weights(self, model, model_config):
        is_first = not SHAPES
        decoder = tuple(f"{name}." for name in model._language_model_names)
        for name, param in model.named_parameters():
            if param.is_meta or not param.is_floating_point():
                continue
            if name.startswith(decoder) and "embed" not in name:  # an encoder may call the embedding, and no more
                param.data.zero_()
                continue
            if is_first:
                SHAPES[name] = param.shape
            getattr(param, "weight_loader", default_weight_loader)(param, _random(name, SHAPES[name]))


def _random(name: str, shape: torch.Size) -> torch.Tensor:
    """Norms are not all ones, nor biases all zeros, which would hide a wrong shard."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1 and shape.numel():
        return values * shape[1:].numel() ** -0.5
    return values * 0.2 + (not name.endswith("bias"))
