"""Validates that padding keeps the output of vLLM's own layers, on one rank and with random weights.

One attention block and one MLP of each kind is run. Plain torch stands in for the kernels that need a cache or a batch:
by their contract, those treat each head alone. Routed experts are not run. They are one kernel, in which a column of
zeros in the down projection adds nothing.

Some layers take only half precision. Every sum is made in float32, so the two runs round alike even then.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...distributed.sync import Unsupported, cause
from ...encoder import pytree
from ...encoder.overrides import Override, overridden
from ...encoder.validate.randomness import noise
from ...encoder.validate.tolerances import TF32, is_close
from ...telemetry.records import any_block
from ..compat.layers import is_linear
from . import layout
from .plain_kernels import PlainAttention, PlainDeltaRule

TOKENS = 8
NOISE_PERIOD = 100_003  # a prime: drawing every weight of a large model's layer would take seconds


def check(original: nn.Module, padded: nn.Module, device: torch.device, not_zeroed: Collection[str] = ()) -> None:
    """Raise Unsupported unless padding keeps the output of each block. Both models are on the meta device.

    In the layers `not_zeroed`, padded weights get other values than zero, as they do in some quantized formats.
    """
    paddings = layout.read(original, padded)
    blocks: dict[tuple[Any, ...], str] = {}
    for name in paddings:
        path = name.rpartition(".")[0]
        if not layout.is_experts(original.get_submodule(path)):
            block = layout.block_of(original, path)
            blocks.setdefault(_kind(original, block, not_zeroed), block)
    for path in blocks.values():
        old, new = original.get_submodule(path), padded.get_submodule(path)
        try:
            with (
                torch.no_grad(),
                torch.device(device),
                overridden(_weights(old, new, path, paddings, device, not_zeroed)),
            ):
                wanted, got = (_run(block, old, new) for block in (old, new))
        except Exception as error:
            reason = cause(error).splitlines()[0][:200]
            raise Unsupported(f"{any_block(path)} could not be validated ({reason})") from error
        if not (wanted.any() and is_close(got, wanted, TF32)):
            raise Unsupported(f"padding changed the output of {any_block(path)} in validation")


def _kind(model: nn.Module, path: str, not_zeroed: Collection[str]) -> tuple[Any, ...]:
    """Return what sets a block apart from those in other layers."""
    return tuple(
        (
            type(module),
            name in not_zeroed,
            *(param.shape for param in module.parameters(recurse=False)),
            *(value for value in vars(module).values() if isinstance(value, (bool, float))),
        )
        for name, module in model.get_submodule(path).named_modules(prefix=path)
    )


def _weights(
    block: nn.Module,
    padded: nn.Module,
    path: str,
    paddings: layout.Layout,
    device: torch.device,
    not_zeroed: Collection[str],
) -> Iterator[Override]:
    """Give `block` random tensors, and `padded` the same with padding."""
    pool = noise([NOISE_PERIOD], device=device)
    for (owner, old), new in zip(block.named_modules(prefix=path), padded.modules()):
        for name, param in old.named_parameters(recurse=False):
            pool = pool.roll(param.numel() // 3 + 1)
            scaled = (pool * param.shape[-1] ** -0.5 if param.dim() > 1 else pool * 0.3 + 0.5).to(param.dtype)
            values = scaled.repeat(param.numel() // NOISE_PERIOD + 1)[: param.numel()].view(param.shape)
            padding = paddings.get(f"{owner}.{name}")
            larger = padding.pad(values) if padding else values
            if padding and owner in not_zeroed:
                larger = larger.masked_fill(larger == 0, 1)
            yield from (Override(old._parameters, name, values), Override(new._parameters, name, larger.contiguous()))
        for name, buffer in old.named_buffers(recurse=False):
            if buffer.is_meta and buffer.is_floating_point():  # of a rotary table, only the first rows are read
                values = torch.empty_like(buffer, device=device)
                first = values[:TOKENS] if buffer.dim() > 1 else values
                first.copy_(noise(first.shape, device=device))
                yield from (Override(module._buffers, name, values) for module in (old, new))


def _run(block: nn.Module, original: nn.Module, padded: nn.Module) -> torch.Tensor:
    """Return the output of `block`, which is `original` or `padded`."""
    overrides = []
    for module, old, new in zip(block.modules(), original.modules(), padded.modules()):
        if isinstance(module, nn.Linear):
            overrides.append(Override(module, "forward", partial(_linear, module, bias=module.bias)))
        elif is_linear(module):
            overrides.append(Override(module.quant_method, "apply", _linear))
        for kernel in filter(layout.is_attention_kernel, module.children()):
            overrides.append(Override(kernel, "forward", _attention(module, old, new).forward))
    given = _arguments(block, _hidden_states(original, padded), original, padded)
    with overridden(overrides), PlainDeltaRule(block):
        output = block(**given)
    return given["output"] if output is None else pytree.tensors(output)[0]


def _hidden_states(original: nn.Module, padded: nn.Module) -> torch.Tensor:
    """Return a block's input, [tokens, hidden size]. That size is the outputs of the layer whose inputs are padded."""
    pairs: Any = [(old.weight, new.weight) for old, new in zip(original.modules(), padded.modules()) if is_linear(old)]
    last = next((old for old, new in pairs if old.shape[layout.INPUTS] != new.shape[layout.INPUTS]), None)
    if last is None:
        raise Unsupported("the width of its output projection does not go by that count")
    return noise([TOKENS, len(last)], last.dtype, last.device)


def _attention(block: nn.Module, original: nn.Module, padded: nn.Module) -> PlainAttention:
    before, after = layout.heads_of(original), layout.heads_of(padded)
    assert before and after
    heads = before if block is original else after
    return PlainAttention(heads, before.sources(heads)[1])


def _linear(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return F.linear(x.float(), layer.weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _arguments(block: nn.Module, hidden: torch.Tensor, original: nn.Module, padded: nn.Module) -> dict[str, Any]:
    """Fill in a block's arguments by their names: they differ among releases, and on the Transformers backend."""
    parameters = inspect.signature(block.forward).parameters
    given: dict[str, Any] = {}
    if "position_embeddings" in parameters and (heads := layout.heads_of(block)):
        hidden, shape = hidden[None], (2, 1, TOKENS, getattr(block, "rotary_ndims", heads.width))
        given["position_embeddings"] = noise(shape, hidden.dtype, hidden.device).unbind()
        if not any(map(layout.is_attention_kernel, block.children())):
            given["attention_instances"] = defaultdict(lambda: _attention(block, original, padded))
    known = {
        "positions": torch.arange(TOKENS),
        "position_ids": torch.arange(TOKENS),
        "output": torch.zeros_like(hidden),
    }
    others = []
    for name, parameter in parameters.items():
        if name in known:
            given[name] = known[name]
        elif name not in given and parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            others.append(name)
    return {**given, **dict.fromkeys(others), others[0]: hidden}
