"""Trial runs. A layer is only rewritten after a float32 copy with random weights has given the same output."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...distributed.sync import Unsupported
from .. import pytree
from ..inspect.plans import plan_for

TOLERANCE = 5e-6  # relative L2; rounding alone stays near 1e-6
TOKENS = 6
LIBRARIES = ("timm.", "transformers.", "kernels.", "torch.")  # transformers decorates layers with `kernels`


@contextmanager
def sandbox() -> Iterator[None]:
    """Work on the CPU and leave the caller's random numbers alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def check_known(layer: nn.Module) -> None:
    """A trial covers a few inputs, so it only vouches for library code and for registered classes."""
    for module in layer.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unsupported("it has forward hooks")
        if "forward" in vars(module):
            raise Unsupported("its forward was replaced on the instance")
        if not (is_library_code(type(module).forward) or plan_for(module) or plan_for(layer)):
            raise Unsupported(f"{type(module).__name__} has a forward of its own; see register_plan()")


def is_library_code(function: Any) -> bool:
    """By where its code, and that of all it wraps, was written. A wrapper may copy the other's name and module."""
    home = function.__globals__["__name__"] if type(function) is FunctionType else ""
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(LIBRARIES) and (wrapped is None or is_library_code(wrapped))


def twin(layer: nn.Module) -> nn.Module:
    """A copy of `layer` on the CPU, with random float32 weights that no wrong shard can hide behind."""
    memo: dict[int, Any] = {}
    for param in layer.parameters():
        values = noise(*param.shape)
        scaled = values * param[0].numel() ** -0.5 if param.dim() > 1 else values * 0.3 + 0.5
        memo[id(param)] = nn.Parameter(scaled, requires_grad=False)
    for buffer in layer.buffers():
        if buffer.is_meta:
            raise Unsupported("it has buffers without values")
        floating = buffer.is_floating_point()
        memo[id(buffer)] = noise(*buffer.shape).abs() + 0.5 if floating else buffer.to("cpu", copy=True)
    clone = copy.deepcopy(layer, memo)
    clone.eval()  # LeViT's returns nothing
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


def same(got: torch.Tensor, want: torch.Tensor, tolerance: float = TOLERANCE) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if not want.is_floating_point():
        return torch.equal(got, want)
    return bool((got - want).norm() <= tolerance * want.norm() < torch.inf)


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that a trial ran with. Its result holds while `has_settings` is true."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if pytree.is_constant(value) and name != "training"}


def has_settings(module: nn.Module, settings: dict[str, Any]) -> bool:
    try:
        return settings.items() <= vars(module).items()
    except (RuntimeError, ValueError):  # one is now a tensor or an array, which has no truth value
        return False


class Reads(TorchFunctionMode):
    """Finds the tensors that a call reads and that outlive it: weights, buffers and whatever a cache holds."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.alive.update({id(x): x for x in pytree.tensors((args, kwargs))})
        return func(*args, **(kwargs or {}))
