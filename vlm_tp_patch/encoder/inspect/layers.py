"""Finds how an attention or MLP layer is built, by watching it run.

Both have one structure: some linear layers fan out, something happens to each head or column on its own, and a last
linear layer sums up.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ...distributed.sync import Unsupported, cause
from .. import pytree
from ..validate.dataflow import Reads
from ..validate.randomness import noise
from .plans import Plan, plan_for

TOKENS = 6  # in an example input
HEADS = ("num_heads", "num_attention_heads", "n_heads")
MASKS = ("attn_mask", "attention_mask", "causal_attention_mask")
PLAIN_ARGUMENTS = (*MASKS, "is_causal", "output_attentions")
PACKED_ARGUMENTS = ("position_embeddings", "cu_seqlens", "rotary_pos_emb", "max_seqlen", "head_mask")
UNREAD = ("output_hidden_states", "return_dict", "image_sizes")  # transformers passes them down to every layer
Arguments = dict[str, Any]
Trait = tuple[str, Hashable]  # an argument's name, and what kind of value it has


class Anatomy(NamedTuple):
    """The structure of an attention or MLP layer."""

    columns: tuple[str, ...]  # the linear layers that fan out
    row: str  # the one that sums up
    width: int  # between them
    heads: int  # 0 for an MLP
    examples: list[tuple[Arguments, Any]]  # calls that it takes, with their outputs; the first is the plainest
    returns_weights: bool  # with eager attention, it or a part of it returns them beside its output


def heads_of(layer: nn.Module) -> int:
    names = ((plan_for(layer) or Plan()).heads or "", *HEADS)
    return next((vars(layer)[name] for name in names if isinstance(vars(layer).get(name), int)), 0)


def parameters_of(layer: nn.Module) -> dict[str, Any]:
    """Return the names that the layer's forward declares, with their defaults."""
    declared = list(inspect.signature(type(layer).forward).parameters.values())[1:]
    return {p.name: None if p.default is p.empty else p.default for p in declared if p.kind == p.POSITIONAL_OR_KEYWORD}


class _Untouchable:
    def _refuse(self, *_: Any) -> Any:
        raise Unsupported("it reads an argument that is meant for the tower")

    __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __getattr__ = _refuse


def unread_arguments(layer: nn.Module) -> Arguments:
    """Return those of UNREAD that the layer's forward would accept, with values that raise if they are used."""
    declared = inspect.signature(type(layer).forward).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in declared.values())
    return {name: _Untouchable() for name in UNREAD if takes_any or name in declared}


def traits(arguments: Arguments, defaults: Mapping[str, Any]) -> set[Trait]:
    """Return what sets a call apart from one with no options. An override serves the traits it was validated with."""
    return {
        (name, _trait(name, value))
        for name, value in arguments.items()
        if name not in UNREAD and value is not defaults.get(name) and (value is not False or defaults.get(name))
    }


def _trait(name: str, value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (value.dim(), value.dtype == torch.bool, is_per_head(name, value)) if name in MASKS else value.dim()
    if isinstance(value, (tuple, list)):
        return tuple(_trait(name, inner) for inner in value)
    return int if name == "max_seqlen" else repr(value)


def is_per_head(name: str, value: Any) -> bool:
    """Tell whether an argument is a mask of (items, heads, queries, keys), as a position bias makes it."""
    return name in MASKS and isinstance(value, torch.Tensor) and value.dim() == 4 and value.shape[1] > 1


def dissect(layer: nn.Module) -> Anatomy:
    """Find a layer's structure by running it, so `layer` has to be a clone. Raises Unsupported."""
    linears = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear)}
    if any(type(m) is not nn.Linear for m in linears.values()):
        raise Unsupported("it has a subclass of Linear")
    declared = list(parameters_of(layer))
    unknown = [name for name in declared[1:] if name not in (*PLAIN_ARGUMENTS, *PACKED_ARGUMENTS)]
    if not declared or (unknown and not plan_for(layer)):
        raise Unsupported(f"its forward takes {', '.join(unknown) or 'no named input'}, which may differ by head")
    heads = max(map(heads_of, layer.modules()))
    first, *_, last = linears.values()
    calls = example_calls(declared, first.in_features, heads, last.in_features // max(1, heads))
    unread = {name: value for name, value in unread_arguments(layer).items() if _takes(layer, calls[0], name, value)}
    plainest, *others = ({**arguments, **unread} for arguments in calls)

    order, output, returns_weights = _trace(layer, linears, plainest)
    *columns, row = order
    width = linears[row].in_features
    if any(linears[name].out_features % width for name in columns) or (heads and width % heads):
        raise Unsupported("its projections differ in width")
    examples = [(plainest, output)]
    for arguments in others:
        try:
            examples.append((arguments, layer(**arguments)))
        except Exception:  # it takes no such call
            continue
    return Anatomy(tuple(columns), row, width, heads, examples, returns_weights)


def _takes(layer: nn.Module, arguments: Arguments, name: str, value: Any) -> bool:
    """Tell whether the layer accepts `name`: it may hand any argument on to a part that refuses it."""
    try:
        layer(**{**arguments, name: value})
    except Exception as error:
        return not isinstance(error, TypeError)
    return True


def _trace(layer: nn.Module, linears: dict[str, nn.Linear], arguments: Arguments) -> tuple[list[str], Any, bool]:
    """Return the order in which a call reaches the linear layers, its output, and `Anatomy.returns_weights`."""
    besides: list[torch.Tensor] = []
    order: list[str] = []
    names = {module: name for name, module in linears.items()}
    hooks = [m.register_forward_hook(lambda module, *_: order.append(names[module])) for m in linears.values()]
    for part in layer.modules():
        hooks.append(part.register_forward_hook(lambda _, __, output: besides.extend(pytree.tensors(output)[1:])))
    try:
        with Reads() as reads:
            output = layer(**arguments)
    except Exception as error:
        raise Unsupported(f"it does not run on a validation input ({cause(error)})") from error
    for hook in hooks:
        hook.remove()
    if sorted(order) != sorted(linears):
        raise Unsupported("it does not call each of its linear layers once")
    held = {name: value for name, value in vars(layer).items() if isinstance(value, torch.Tensor)}
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers(), *held.items()):
        if id(tensor) not in reads.alive and not name.endswith("num_batches_tracked"):
            raise Unsupported(f"validation did not reach its {name}, which may differ by head")
    return order, output, any(x.dim() > 2 for x in besides)


def example_calls(declared: list[str], width: int, heads: int, head_dim: int) -> list[Arguments]:
    """Return calls to validate a forward with the `declared` parameters. The first is the plainest."""

    def call(*tokens: int, rotary: tuple[int, ...] = ()) -> Arguments:
        arguments: Arguments = {declared[0]: noise((*tokens, width))}
        if "cu_seqlens" in declared:
            arguments["cu_seqlens"] = torch.tensor([0, 2, tokens[-1]], dtype=torch.int32)
        if heads and "position_embeddings" in declared:
            angles = noise((*rotary, tokens[-1], head_dim))
            arguments["position_embeddings"] = (angles.cos(), angles.sin())
        return arguments

    if "cu_seqlens" in declared:
        masked = [{**call(TOKENS), name: noise((1, 1, TOKENS, TOKENS))} for name in MASKS if name in declared]
        return [call(TOKENS), call(16), {**call(TOKENS), "max_seqlen": TOKENS - 2}, *masked]
    calls = [call(2, TOKENS), call(1, 16), call(TOKENS), call(2, 3, TOKENS)]
    if "position_embeddings" in declared:
        calls += [call(2, TOKENS, rotary=(2,)), {**calls[0], "position_ids": torch.arange(TOKENS)}]
    if "is_causal" in declared:
        calls.append({**calls[0], "is_causal": True})
    for name in (name for name in MASKS if name in declared):
        for leading in (2, 1), (2, heads or 1), ():
            bias = noise((*leading, TOKENS, TOKENS))
            calls += [{**calls[0], name: mask} for mask in (bias, (bias > 0) | torch.eye(TOKENS, dtype=torch.bool))]
    return calls
