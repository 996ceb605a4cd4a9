"""Recognises vLLM's kinds of layer."""

from __future__ import annotations

from typing import Any

import torch

from .introspection import lookup


def is_skipped(module: torch.nn.Module) -> bool:
    """Return whether this is vLLM's placeholder: no images are allowed, or another pipeline stage encodes them."""
    return type(module).__name__ in ("StageMissingLayer", "PPMissingLayer")


def language_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the submodules that the model has marked as its language model."""
    parts = (lookup(model, name) for name in getattr(model, "_language_model_names", ()))
    return [part for part in parts if part is not None]


def encoder_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the largest submodules that hold no part of the language model: the towers and their projectors."""
    language = set(language_parts(model))

    def parts(module: torch.nn.Module) -> list[torch.nn.Module]:
        if module in language or is_skipped(module):
            return []
        is_mixed = module is model or not language.isdisjoint(module.modules())
        return [part for child in module.children() for part in parts(child)] if is_mixed else [module]

    return parts(model)


def treats_rows_alike(module: torch.nn.Module) -> bool:
    """Rule out quantized layers, which may scale by all of their rows, and LoRA, which goes by the step's requests."""
    return not any(holds_quantized(layer) or "LoRA" in type(layer).__name__ for layer in module.modules())


def has_parallel_layers(module: torch.nn.Module) -> bool:
    return any(
        base.__module__.startswith("vllm.") and "Parallel" in base.__name__
        for layer in module.modules()
        for base in type(layer).__mro__
    )


def is_quantized(linear: torch.nn.Linear, quant_config: Any, prefix: str) -> bool:
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with torch.device("meta"):
        layer = ReplicatedLinear(linear.in_features, linear.out_features, quant_config=quant_config, prefix=prefix)
    return holds_quantized(layer)


def holds_quantized(layer: torch.nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is not None and "Unquantized" not in type(method).__name__


def is_linear(layer: torch.nn.Module) -> bool:
    """Return whether `layer` is a linear layer of torch or of vLLM."""
    return isinstance(layer, torch.nn.Linear) or any(kind.__name__ == "LinearBase" for kind in type(layer).__mro__)


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Return whether `layer` is linear, unquantized, and has no parameters but `weight` and `bias`."""
    return is_linear(layer) and not holds_quantized(layer) and layer._parameters.keys() <= {"weight", "bias"}


def is_plain_parallel_embedding(layer: torch.nn.Module) -> bool:
    """Return whether `layer` is an embedding whose shards, concatenated, are its table and then padding."""
    is_sharded = type(layer).__name__ == "VocabParallelEmbedding" and lookup(layer, "tp_size") > 1
    return is_sharded and lookup(layer, "num_added_embeddings") == 0 and not holds_quantized(layer)


def cuts_a_group(layer: torch.nn.Module) -> bool:
    """Return whether a shard cuts a quantization group. Some GPTQ kernels then fail late or take wrong scales."""
    group, inputs = lookup(layer, "quant_method.quant_config.group_size"), lookup(layer, "input_size_per_partition")
    return bool(group and group > 0 and inputs and inputs != lookup(layer, "input_size") and inputs % group)


def sums_a_whole_shared_expert(layer: torch.nn.Module) -> bool:
    """Return whether this layer of experts adds up the ranks' outputs of a shared expert that each computes in full.

    The Transformers backend replicates an MLP whose width TP does not divide, and so counts it once for each rank.
    """
    shared = lookup(layer, "_shared_experts._layer")
    if type(shared).__name__ != "SharedExpertMLP" or ".models.transformers." not in type(shared).__module__:
        return False
    is_partial = any(hasattr(part, "input_is_parallel") and not part.reduce_results for part in shared.modules())
    return not is_partial and not lookup(layer, "moe_config.is_sequence_parallel")


def is_timm_model(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("timm.") and hasattr(type(module), "forward_features")
