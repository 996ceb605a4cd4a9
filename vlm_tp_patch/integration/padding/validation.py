"""Validates that padding keeps a decoder's output, on the Transformers model with random weights."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ...distributed.sync import Unsupported, cause
from ...encoder.inspect.layers import TOKENS
from ...encoder.validate.randomness import cpu_sandbox
from ...encoder.validate.tolerances import is_close
from .plan import PROJECTIONS, Padding

MLP_WIDTH, VOCABULARY = 20, 16  # neither bears on the result, and the real ones take long


def check(config: Any, padding: Padding) -> None:
    """Raise Unsupported unless padding keeps the output of the model with this text config."""
    extra = padding.after.mlp_width - padding.before.mlp_width
    small = padding._replace(
        before=padding.before._replace(mlp_width=MLP_WIDTH), after=padding.after._replace(mlp_width=MLP_WIDTH + extra)
    )
    try:
        with cpu_sandbox():
            _compare(_shrunk(config), small)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"its validation could not run ({cause(error).splitlines()[0][:200]})") from None


def _shrunk(config: Any) -> Any:
    """Return a small copy of `config`, with one layer of each kind."""
    config = copy.deepcopy(config)
    kinds = list(dict.fromkeys(getattr(config, "layer_types", None) or ()))
    config.num_hidden_layers = len(kinds) or 1
    if kinds:
        config.layer_types = kinds
    config.intermediate_size, config.vocab_size, config.pad_token_id = MLP_WIDTH, VOCABULARY, None
    return config


def _compare(config: Any, padding: Padding) -> None:
    padded_config = copy.deepcopy(config)
    padding.write_into(padded_config)
    with torch.device("meta"):  # experts would take long to build
        layers = [name.rpartition(".")[2] for name, _ in _build(config).named_modules()]
    if not layers.count("o_proj") == layers.count("down_proj") == config.num_hidden_layers or "experts" in layers:
        raise Unsupported("its layers are not each one plain attention and one plain MLP")

    unpadded, padded = _build(config), _build(padded_config)
    for (name, weight), target in zip(unpadded.named_parameters(), padded.parameters()):
        weight.normal_(*(0, weight.shape[-1] ** -0.5) if weight.dim() > 1 else (0.5, 0.3))
        parts, axis = PROJECTIONS.get(["", *name.split(".")][-2], ("", 0))
        value = padding.pad(weight, parts, axis) if parts and axis < weight.dim() else weight
        if value.shape != target.shape:
            raise Unsupported(f"its {name} would have to be padded too")
        target.copy_(value)
    tokens = torch.arange(TOKENS)[None]
    if not is_close(padded(tokens, use_cache=False)[0], unpadded(tokens, use_cache=False)[0]):
        raise Unsupported("padding changed its output in validation")


def _build(config: Any) -> Any:
    from transformers import AutoModel

    options = {"attn_implementation": "eager", "trust_remote_code": False}
    return AutoModel.from_config(copy.deepcopy(config), **options).float().eval()
