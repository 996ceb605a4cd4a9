"""Reads what to pad from the layers of a model, built for one rank with the checkpoint's counts and with padded ones.

Whatever is longer in the second is padded. Attention's heads go where `heads.py` puts them. Everything else keeps its
place, and zeros follow it: the columns of MLPs and experts, and the heads of linear attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported
from ...telemetry.records import any_block
from ..compat.introspection import lookup
from ..compat.layers import holds_quantized, is_linear
from . import counts
from .heads import Heads, Sources

OUTPUTS, INPUTS = 0, 1
STORED_INPUTS_FIRST = ("qweight", "qzeros", "scales")  # AWQ's and GPTQ's tensors; all others are [outputs, inputs]


class Section(NamedTuple):
    """Features that are padded alike, such as the queries in a fused projection."""

    before: int
    after: int
    sources: Sources = ()  # for heads that move; without them, zeros are appended
    heads: int = 1

    def pad(self, rows: torch.Tensor) -> torch.Tensor:
        """Pad along the first dimension, on which one row may hold or scale several features."""
        if self.sources:
            if len(rows) % self.heads:
                raise Unsupported("a head is not a multiple of its quantization's group size")
            heads = rows.unflatten(0, (self.heads, -1))
            zeros = torch.zeros_like(heads[0])
            return torch.cat([zeros if source is None else heads[source] for source in self.sources])
        added = Fraction(len(rows) * (self.after - self.before), self.before)
        if added.denominator > 1:
            raise Unsupported("its heads or columns do not fill whole quantization groups")
        return torch.cat([rows, rows.new_zeros(int(added), *rows.shape[1:])])


class TensorPadding(NamedTuple):
    """How one parameter's tensors in the checkpoint are padded."""

    sections: tuple[Section, ...]
    dim: int
    features: int | None  # that each entry along `dim` holds or scales; None if only the checkpoint shows it
    shape: tuple[int, ...]  # of the padded parameter on one rank alone

    def pad(self, tensor: torch.Tensor, parts: Sequence[int] | None = None) -> torch.Tensor:
        """Pad a tensor that holds the sections `parts`, or all of them."""
        sections = self.sections if parts is None else [self.sections[part] for part in parts]
        length = sum(section.before for section in sections)
        features = self.features or max(1, length // tensor.shape[self.dim])
        if tensor.shape[self.dim] * features != length or any(section.before % features for section in sections):
            raise Unsupported(
                f"a tensor of shape {tuple(tensor.shape)} does not hold {length} features in whole groups"
            )
        bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # torch can't join every FP8 type
        rows = bits.movedim(self.dim, 0).split([section.before // features for section in sections])
        return (
            torch.cat([section.pad(own) for section, own in zip(sections, rows)])
            .view(tensor.dtype)
            .movedim(0, self.dim)
        )


Layout = dict[str, TensorPadding]  # by the name of a parameter


def read(original: nn.Module, padded: nn.Module) -> Layout:
    """Return how each parameter is padded. Raises Unsupported if the models differ in more than padding explains."""
    before, after = dict(original.named_modules()), dict(padded.named_modules())
    if [*before] != [*after]:
        raise Unsupported("with other counts it is built of other layers")
    layout = {}
    for path, module in before.items():
        _check_settings(path, module, after[path])
        for name, param in module.named_parameters(recurse=False):
            shape = tuple(getattr(after[path], name).shape)
            if shape == param.shape:
                continue
            if is_attention_kernel(module):
                raise Unsupported(f"{any_block(path)}.{name} is held for each head")
            if is_experts(module):
                layout[f"{path}.{name}"] = _of_experts(module, after[path], name, shape)
            else:
                block = block_of(original, path)
                lengths = _lengths(module, after[path], name, before[block], after[block])
                sections = tuple(_section(*pair, before[block], after[block]) for pair in lengths)
                layout[f"{path}.{name}"] = of_tensor(sections, param, shape)
    return layout


def block_of(model: nn.Module, path: str) -> str:
    """Return the path of the attention or MLP to which a layer belongs, or which it is."""
    return path if any(map(is_linear, model.get_submodule(path).children())) else path.rpartition(".")[0]


def is_experts(module: nn.Module) -> bool:
    return any(name.startswith("w2_") for name in module._parameters)


def is_attention_kernel(module: nn.Module) -> bool:
    """Return whether this is vLLM's layer that takes queries, keys and values, and holds the KV cache."""
    return hasattr(module, "impl") and not any(map(is_linear, module.children()))


def is_linear_attention(module: nn.Module) -> bool:
    return hasattr(module, "num_k_heads") and hasattr(module, "conv1d")


def heads_of(block: Any) -> Heads | None:
    """Return an attention block's heads, from its kernel or else, on the Transformers backend, from its config."""
    if impl := lookup(next(filter(is_attention_kernel, block.children()), None), "impl"):
        return Heads(impl.num_heads, impl.num_kv_heads, impl.head_size)
    kinds = counts.attention_heads(block.config) if hasattr(block, "layer_idx") and hasattr(block, "config") else []
    is_attention = kinds and type(block).__name__.endswith("Attention") and not is_linear_attention(block)
    return kinds[block.layer_idx % len(kinds)] if is_attention else None


def linear_sizes(layer: Any) -> tuple[int, int]:
    """Return a linear layer's outputs and inputs."""
    return lookup(layer, "output_size", "out_features"), lookup(layer, "input_size", "in_features")


def expert_width(experts: Any) -> int:
    width = lookup(experts, "moe_config.intermediate_size")
    return int(width or experts.intermediate_size_per_partition * experts.tp_size)


def _check_settings(path: str, module: nn.Module, padded: nn.Module) -> None:
    """Rule out a factor or a table that goes by a count, such as a softmax scale or ALiBi's slopes."""
    for old, new in (module, padded), (lookup(module, "impl"), lookup(padded, "impl")):
        for name, value in {**getattr(old, "__dict__", {}), **getattr(old, "_buffers", {})}.items():
            is_table = isinstance(value, torch.Tensor) and value.shape != getattr(new, name).shape
            if is_table or isinstance(value, float) and value != getattr(new, name):
                raise Unsupported(f"{any_block(path)}.{name} goes by a count that would change")


def _lengths(layer: Any, padded: Any, name: str, block: Any, padded_block: Any) -> list[tuple[int, int]]:
    """Return the length of each section in a parameter, before and after."""
    if not is_linear(layer):
        shapes = zip(getattr(layer, name).shape, getattr(padded, name).shape)
        return [(old, new) for old, new in shapes if old != new][:1]
    if linear_sizes(layer)[INPUTS] != linear_sizes(padded)[INPUTS]:
        return [(linear_sizes(layer)[INPUTS], linear_sizes(padded)[INPUTS])]
    return list(zip(_output_sections(layer, block), _output_sections(padded, padded_block)))


def _output_sections(layer: Any, block: Any) -> list[int]:
    """Return the lengths of the projections that are fused in a layer. Where it does not say, they are inferred."""
    outputs = linear_sizes(layer)[OUTPUTS]
    if len(stated := getattr(layer, "output_sizes", ())) > 1:
        return list(stated)
    if is_linear_attention(block):
        return [block.key_dim, block.key_dim, block.value_dim] if layer is block.conv1d else [outputs]
    projections = list(filter(is_linear, block.children()))
    if len(projections) > 2:
        return [outputs]
    if heads := heads_of(block):
        fused = [count * heads.width for count in (heads.queries, heads.kv, heads.kv)]
    else:
        fused = [linear_sizes(other)[INPUTS] for other in projections if other is not layer] * 2
    return fused if sum(fused) == outputs else [outputs]


def _section(before: int, after: int, block: nn.Module, padded_block: nn.Module) -> Section:
    """Tell query heads from KV heads by how much they grow. If both grow alike, neither moves."""
    old, new = heads_of(block), heads_of(padded_block)
    for count, sources in zip(old, old.sources(new)) if old and new else ():
        if before * len(sources) == after * count and sources != (*range(count), *[None] * (len(sources) - count)):
            return Section(before, after, sources, count)
    return Section(before, after)


def of_tensor(sections: tuple[Section, ...], param: torch.Tensor, shape: tuple[int, ...]) -> TensorPadding:
    """Return the padding that takes `param` to `shape`, or raise Unsupported."""
    dim = next(dim for dim, (old, new) in enumerate(zip(param.shape, shape)) if old != new)
    padding = TensorPadding(sections, dim, max(1, sum(s.before for s in sections) // param.shape[dim]), shape)
    line = [param.shape[dim] if axis == dim else 1 for axis in range(param.dim())]
    length = padding.pad(torch.empty(line, dtype=torch.uint8, device="cpu")).shape[dim]
    if (*param.shape[:dim], length, *param.shape[dim + 1 :]) != shape:
        raise Unsupported("its heads or columns do not fill whole quantization groups")
    return padding


def _of_experts(experts: nn.Module, padded: nn.Module, name: str, shape: tuple[int, ...]) -> TensorPadding:
    """Go by the checkpoint's conventions: a loader gets one projection at a time, which it may transpose or repack."""
    projection, _, tensor = name.partition("_")
    has_inputs_last = tensor not in STORED_INPUTS_FIRST
    dim = -1 if tensor in ("bias", "g_idx") or (projection == "w2") == has_inputs_last else -2
    features = None if holds_quantized(experts) and tensor != "weight" else 1
    return TensorPadding((Section(expert_width(experts), expert_width(padded)),), dim, features, shape)
