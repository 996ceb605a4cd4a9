"""Fixes Chameleon's loading, logits, residual and image dtype."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...encoder.strategies.tensor_parallel.linear import ShardLoader
from ...patching.edits import Edits, need
from ...patching.patch import NotNeeded, UnsupportedTarget
from ...patching.registry import registry
from ..compat.vllm_group import VllmGroup
from . import missing_logits, probes

MODEL = "ChameleonForConditionalGeneration"


def head_loader(name: str, heads: int, head_dim: int, rank: int, size: int) -> ShardLoader:
    """Return a row-parallel loader for a [heads, head_dim] weight. With fewer heads than ranks, heads repeat."""
    return ShardLoader(name, (heads, head_dim), 0, rank * heads // size, max(1, heads // size))


def norm_loader(module: ModuleType, edits: Edits) -> None:
    attention = need(module, "ChameleonAttention")
    stock = getattr(need(module, "ChameleonLayerNorm")((1, 1), device="meta").weight, "weight_loader", None)
    if stock is not None and getattr(stock, "__name__", "") != "row_parallel_weight_loader":
        raise UnsupportedTarget("the q/k norms have a loader that this patch does not know")

    def attach(model: torch.nn.Module) -> None:
        group = VllmGroup()
        for prefix, layer in model.named_modules():
            if isinstance(layer, attention):
                for norm, heads in (("q_norm", layer.total_num_heads), ("k_norm", layer.total_num_kv_heads)):
                    for name, param in getattr(layer, norm).named_parameters(f"{prefix}.{norm}"):
                        param.weight_loader = head_loader(name, heads, layer.head_dim, group.rank, group.world_size)

    edits.after(need(module, MODEL), "__init__", attach)


def logits(module: ModuleType, edits: Edits) -> None:
    model_class = need(module, MODEL)
    vocabulary = SimpleNamespace(vocabulary_mapping=SimpleNamespace(image_tokens=[0]))
    bare = SimpleNamespace(logits_processor=lambda *_, **__: None, lm_head=None, model=vocabulary)
    if not probes.crashes(need(model_class, "compute_logits"), bare):
        raise NotNeeded("compute_logits already allows for None")
    missing_logits.tolerate(edits, model_class, lambda: None)


def swin_norm(module: ModuleType, edits: Edits) -> None:
    layer = need(module, "ChameleonSwinDecoderLayer")
    bare = SimpleNamespace(
        self_attn=lambda hidden_states, **_: hidden_states,
        **dict.fromkeys(("input_layernorm", "mlp", "post_attention_layernorm"), lambda x: x),
    )
    with probes.of("the swin_norm layer"):  # with sublayers that change nothing, a correct layer turns 1 into 4
        hidden, residual = probes.call(layer.forward, bare, hidden_states=torch.ones(1, device="cpu"))
    if (hidden if residual is None else hidden + residual) == 4:
        raise NotNeeded("the residual is added once")
    if hidden != 4:
        raise UnsupportedTarget("the swin_norm layer has changed")

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, _ = original(*args, **kwargs)
        return hidden, torch.zeros_like(hidden)  # not None: pipeline stages send it on

    def announce(model: Any) -> None:
        if any(isinstance(inner, layer) for inner in model.modules()):
            text = "Chameleon with swin_norm: stock adds the last residual twice, so outputs now differ from stock's"
            registry.note("chameleon-swin-norm", f"{text} and match Hugging Face's", warn=True)

    edits.wrap(layer, "forward", forward)
    edits.after(need(module, MODEL), "__init__", announce)


def image_dtype(module: ModuleType, edits: Edits) -> None:
    model_class = need(module, MODEL)
    encode = need(model_class, "embed_multimodal", "get_multimodal_embeddings", "forward")
    config_dtypes = {"dtype": torch.float16, "torch_dtype": torch.bfloat16}  # they differ, to show which one is read
    with probes.of("Chameleon's pixel path"):
        arrived = _dtype_at_the_tokenizer(encode, SimpleNamespace(**config_dtypes), torch.float64)
    if arrived == torch.float64:
        raise NotNeeded("pixels are not cast to the config's dtype")
    read = next((name for name, dtype in config_dtypes.items() if dtype == arrived), None)
    if read is None:
        raise UnsupportedTarget(f"Chameleon's pixel path has changed: a probe's pixels arrive as {arrived}")

    def use_runtime_dtype(model: Any) -> None:
        model.config = copy.copy(model.config)
        setattr(model.config, read, torch.get_default_dtype())

    edits.after(model_class, "__init__", use_runtime_dtype)


def _dtype_at_the_tokenizer(encode: Callable[..., Any], config: Any, given: torch.dtype) -> torch.dtype:
    """Return the dtype in which `encode` hands pixels of dtype `given` to the image tokenizer."""
    seen = []

    class Arrived(Exception):
        pass

    def get_image_tokens(pixels: torch.Tensor) -> None:
        seen.append(pixels.dtype)
        raise Arrived

    bare = SimpleNamespace(
        config=config,
        model=SimpleNamespace(vqmodel=object(), get_image_tokens=get_image_tokens),
        _parse_and_validate_image_input=lambda **_: {"data": torch.zeros(1, dtype=given, device="cpu")},
    )
    with contextlib.suppress(Arrived):
        probes.call(encode, bare)
    return seen[0]
