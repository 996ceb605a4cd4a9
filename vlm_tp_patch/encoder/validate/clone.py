"""Clones of a layer or of a tower with random float32 weights, to validate on.

The real weights won't do. They may be dummies or zeros that hide a dependence until others are loaded, and half
precision rounds by more than a weak dependence changes.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ..overrides import Override
from . import randomness
from .randomness import CPU, noise
from .user_hooks import hook_tables, is_foreign

OFFSETS, OFFSET = 256, 16  # weights of one shape are overlapping windows on one tensor, this many and this far apart
STATISTICS = {"running_mean": 0.0, "running_var": 1.0}


def random_weight(like: torch.Tensor, device: torch.device = CPU) -> nn.Parameter:
    """Return a float32 weight that no wrong shard can hide behind: a bias or a scale is far from both 0 and 1."""
    values = noise(like.shape, device=device)
    scaled = values * like.shape[1:].numel() ** -0.5 if like.dim() > 1 else values * 0.3 + 0.5
    return nn.Parameter(scaled, requires_grad=False)


def random_weights(layer: nn.Module, device: torch.device, keep_dtypes: bool = False) -> list[Override]:
    """Return overrides that give `layer` itself random weights, in float32 unless they keep their dtypes."""

    def weight(like: torch.Tensor) -> nn.Parameter:
        values = random_weight(like, device)
        return nn.Parameter(values.to(like.dtype), requires_grad=False) if keep_dtypes else values

    return [
        Override(part._parameters, name, weight(param))
        for part in layer.modules()
        for name, param in part.named_parameters(recurse=False)
    ]


def clone_layer(layer: nn.Module) -> nn.Module:
    """Clone a layer to the CPU, in eval mode and with random buffers too. Call it inside `cpu_sandbox`."""
    memo: dict[int, Any] = {id(param): random_weight(param) for param in layer.parameters()}
    for buffer in layer.buffers():
        if buffer.is_meta:
            raise Unsupported("it has buffers without values")
        floating = buffer.is_floating_point()
        memo[id(buffer)] = noise(buffer.shape).abs() + 0.5 if floating else buffer.to("cpu", copy=True)
    clone = copy.deepcopy(layer, memo)
    clone.eval()  # LeViT's returns nothing
    for module in clone.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "_attn_implementation"):
            config._attn_implementation = "eager"  # the others may need a GPU
    return clone


def clone_tower(model: nn.Module, not_copied: Iterable[Any]) -> nn.Module:
    """Clone a tower on its device, in about one block's memory and without the user's hooks."""
    memo: dict[int, Any] = {id(value): value for value in not_copied}
    pools: dict[Any, torch.Tensor] = {}
    for number, (name, param) in enumerate(model.named_parameters()):
        memo[id(param)] = _pooled_weight(name, param, number, pools) if param.is_floating_point() else param
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            value = STATISTICS.get(name.rpartition(".")[2])
            copied = buffer.to(torch.float32, copy=True)
            memo[id(buffer)] = copied if value is None else copied.fill_(value)
    for module in model.modules():
        for table in hook_tables(module):
            if any(map(is_foreign, table.values())):
                memo[id(table)] = OrderedDict((key, hook) for key, hook in table.items() if not is_foreign(hook))

    clone = copy.deepcopy(model, memo)
    for module in clone.modules():
        config = vars(module).get("config")
        if "flash" in (getattr(config, "_attn_implementation", None) or ""):  # which takes no float32
            config._attn_implementation = "sdpa"  # type: ignore[union-attr]
        if isinstance(module, (nn.Linear, nn.modules.conv._ConvNd)):
            module.register_forward_hook(_Gain())
    return clone


def _pooled_weight(name: str, param: torch.Tensor, number: int, pools: dict[Any, torch.Tensor]) -> nn.Parameter:
    """Return the tower's `number`th random weight, as a window on the pool for its shape."""
    is_bias = name.endswith("bias")
    kind = param.shape, param.device, is_bias
    if kind not in pools:
        pool = torch.randn(param.numel() + OFFSETS * OFFSET, dtype=torch.float32, device=param.device)
        if is_bias:
            pools[kind] = pool.mul_(0.1)
        elif max(param.shape, default=1) == param.numel():  # a scale
            pools[kind] = pool.mul_(0.1).add_(0.7)
        else:
            pools[kind] = pool.mul_((len(param) / max(1, param.numel())) ** 0.5)
    start = number % OFFSETS * OFFSET
    return nn.Parameter(pools[kind][start : start + param.numel()].view(param.shape), requires_grad=False)


class _Gain:
    """Scales a layer's output by a factor that its first call fixes, so that depth neither drowns nor blows it up."""

    def __init__(self) -> None:
        self.factor: float | None = None

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return None
        if self.factor is None:
            with torch._C.DisableTorchFunction():  # this read is not the tower's
                self.factor = float(output.square().mean().clamp_min(1e-30)) ** -0.5
        return output * self.factor


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Compute in seeded float32, without gradients, TF32 or cuDNN's approximate convolutions."""
    with ExitStack() as stack:
        for context in torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            stack.enter_context(context)
        stack.enter_context(randomness.left_as_found(device))
        for generator in randomness.RandomState(device).generators:
            generator.manual_seed(0)
        for owner, name, value in _precision_switches() if device.type == "cuda" else ():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _precision_switches() -> list[tuple[Any, str, Any]]:
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):  # a torch that has it refuses a mix with the older switch
        no_tf32: tuple[Any, str, Any] = (matmul, "fp32_precision", "ieee")
    else:
        no_tf32 = (matmul, "allow_tf32", False)
    return [no_tf32, (torch.backends.cudnn, "enabled", False)]
