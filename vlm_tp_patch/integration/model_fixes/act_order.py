"""Stops start-up where a quantized kernel is wrong on a shard of a layer with activation order.

With activation order, `g_idx` scatters each group over a layer's inputs, so a row-parallel shard has an odd part of
every group. Some releases' Marlin then takes wrong scales. It is right on the unsharded layer, our reference.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.group import PeerLost
from ...distributed.sync import run_at_startup
from ...encoder.validate.randomness import cpu_sandbox, noise
from ...patching.edits import Edits
from ..compat.collectives import single_rank_group
from ..compat.introspection import lookup
from ..compat.vllm_group import VllmGroup
from ..model_build.stages import ModelBuild, Proceed, add_stage

TOKEN_COUNTS = (1, 16, 256)  # kernels tile decoding and prefill differently
TOLERANCE = 0.02  # rounding to bfloat16 twice gives 0.004
HAS_ACT_ORDER = ("quant_method.quant_config.desc_act", "scheme.has_g_idx")  # GPTQ, and compressed-tensors


def apply(loader: ModuleType, edits: Edits) -> None:
    def stage(build: ModelBuild, proceed: Proceed) -> nn.Module:
        model, refusal = proceed(), None
        with edits.fall_back_on_error(PeerLost):
            if build.config.get("model_config.quantization") and (group := VllmGroup(build.config)).world_size > 1:
                _, faults = run_at_startup(
                    group, lambda: _first_fault(model), lambda fault: fault, "checking activation order"
                )
                refusal = next(filter(None, faults), None)
        if refusal:
            raise ValueError(refusal)
        return model

    add_stage(loader, edits, stage)


def _first_fault(model: nn.Module) -> str | None:
    """Validate one layer of each shape, since that picks the kernel. Describe the first that is wrong."""
    at_risk = ((name, layer) for name, layer in model.named_modules() if _is_at_risk(layer))
    layers = {(layer.input_size, layer.output_size): (name, layer) for name, layer in at_risk}
    for name, layer in layers.values():
        error = _error_of_a_shard(layer, lookup(layer, "prefix") or name)
        if not error <= TOLERANCE:
            return (
                f"This checkpoint is quantized with activation order (desc_act), and at TP={layer.tp_size} this vLLM's "
                f"kernel is off by {error:.0%} on a shard of {name}, so answers would be wrong. Use "
                "--pipeline-parallel-size in place of TP, or a checkpoint without activation order."
            )
    return None


def _is_at_risk(layer: Any) -> bool:
    is_row_parallel = hasattr(layer, "input_is_parallel") and layer.input_size_per_partition < layer.input_size
    return bool(is_row_parallel and lookup(layer, *HAS_ACT_ORDER) and not next(layer.parameters()).is_meta)


def _error_of_a_shard(layer: Any, prefix: str) -> float:
    """Return the relative L2 error of a new layer like `layer`, with random weights. It sends nothing."""
    quant_config = lookup(layer, "quant_config", "quant_method.quant_config")
    options = {"bias": False, "params_dtype": layer.params_dtype, "quant_config": quant_config, "prefix": prefix}
    shard = type(layer)(layer.input_size, layer.output_size, **options)
    with single_rank_group():
        unsharded = type(layer)(layer.input_size, layer.output_size, **options)
    device = next(layer.parameters()).device
    group_size = lookup(layer, "quant_method.quant_config.group_size", "scheme.group_size")
    with cpu_sandbox():
        stored = {name: _random(name, param, group_size) for name, param in unsharded.named_parameters()}
        inputs = [noise((count, layer.input_size)).to(device, layer.params_dtype) for count in TOKEN_COUNTS]
    for clone in unsharded, shard:
        for name, param in clone.named_parameters():
            param.weight_loader(param, stored[name]) if clone is shard else param.data.copy_(stored[name])
        clone.quant_method.process_weights_after_loading(clone)

    first, errors = VllmGroup().rank * layer.input_size_per_partition, []
    columns = slice(first, first + layer.input_size_per_partition)
    for x in inputs:
        masked = torch.zeros_like(x)
        masked[:, columns] = x[:, columns]
        wanted = unsharded.quant_method.apply(unsharded, masked).float()
        got = shard.quant_method.apply(shard, x[:, columns].contiguous()).float()
        errors.append((got - wanted).norm() / wanted.norm())
    return float(torch.stack(errors).max())


def _random(name: str, like: torch.Tensor, group_size: int) -> torch.Tensor:
    """Return random values for a quantized tensor. Scales differ much among groups, so that a wrong one shows."""
    if name.endswith("g_idx"):
        return (torch.randperm(len(like)) // group_size).to(like.dtype)
    if like.is_floating_point():
        return (0.001 + 0.01 * torch.rand(like.shape, dtype=torch.float32)).to(like.dtype)
    return torch.randint(-(2**31), 2**31 - 1, like.shape, dtype=like.dtype)
