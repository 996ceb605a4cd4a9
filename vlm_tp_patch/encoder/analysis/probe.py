"""Trial runs. A layer is only rewritten after a float32 copy with random weights has given the same output."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .plans import plan_for

TOLERANCE = 5e-6  # relative L2; rounding alone stays near 1e-6
TOKENS = 6
LIBRARIES = ("timm.", "transformers.", "torch.nn.")


class Unfit(Exception):
    """Why a layer stays as it is."""


@contextmanager
def sandbox() -> Iterator[None]:
    """Work on the CPU and leave the caller's random numbers alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def check_known(layer: nn.Module) -> None:
    """A trial covers one input size, so it only vouches for library code and for registered classes."""
    for module in layer.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unfit("it has forward hooks")
        if "forward" in vars(module):
            raise Unfit("its forward was replaced on the instance")
        if not (type(module).forward.__module__.startswith(LIBRARIES) or plan_for(module) or plan_for(layer)):
            raise Unfit(f"{type(module).__name__} has a forward of its own; see register_plan()")


def twin(layer: nn.Module) -> nn.Module:
    """A copy of `layer` on the CPU, with random float32 weights that no wrong shard can hide behind."""
    memo: dict[int, Any] = {}
    for param in layer.parameters():
        values = noise(*param.shape)
        scaled = values * param[0].numel() ** -0.5 if param.dim() > 1 else values * 0.3 + 0.5
        memo[id(param)] = nn.Parameter(scaled, requires_grad=False)
    for buffer in layer.buffers():
        if buffer.is_meta:
            raise Unfit("it has buffers without values")
        memo[id(buffer)] = buffer.to("cpu", torch.float32 if buffer.is_floating_point() else None, copy=True)
    clone = copy.deepcopy(layer, memo).eval()
    for module in clone.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "_attn_implementation"):
            config._attn_implementation = "eager"  # the others may need a GPU
    return clone


def fingerprint(layer: nn.Module) -> str:
    """Equal for layers that differ in their weights alone, so that one trial serves them all."""
    return repr(
        [
            (
                name,
                id(type(module)),
                [(key, param.shape) for key, param in module.named_parameters(recurse=False)],
                [
                    (key, value if isinstance(value, (int, float, str, tuple)) else value is None)
                    for key, value in vars(module).items()
                    if not key.startswith("_") and key not in ("layer_idx", "drop_prob")
                ],
            )
            for name, module in layer.named_modules()
        ]
    )


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def same(got: torch.Tensor, want: torch.Tensor) -> bool:
    return got.shape == want.shape and bool((got - want).norm() <= TOLERANCE * want.norm())
