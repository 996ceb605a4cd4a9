"""Medusa's logits, token map and draft ranks."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...hooks.edits import Edits, need
from ...hooks.patch import NotNeeded
from ...hooks.registry import registry
from ..compat.introspection import lookup
from . import missing_logits

DRIVER_ONLY_DRAFTS = ("medusa", "mlp_speculator")


def logits(module: ModuleType, edits: Edits) -> None:
    medusa = need(module, "Medusa")
    bare = SimpleNamespace(logits_processor=lambda *_, **__: None, lm_heads=[None], token_map=[0], orig_vocab_size=1)
    in_logits = missing_logits.crashes(need(medusa, "compute_logits"), bare, hidden_states=[None])
    in_sample = hasattr(medusa, "sample") and missing_logits.crashes(medusa.sample, bare, logits=[])
    if not (in_logits or in_sample):
        raise NotNeeded("Medusa already allows for ranks without logits")

    def sample(original: Callable[..., Any], model: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        return original(model, logits, *args, **kwargs) if len(logits) else []

    if in_logits:
        missing_logits.tolerate(edits, medusa, list)
    if in_sample:
        edits.wrap(medusa, "sample", sample)


def token_map(module: ModuleType, edits: Edits) -> None:
    medusa = need(module, "Medusa")
    if not re.search(r"^\s*self\.token_map\.to\(", inspect.getsource(need(medusa, "load_weights")), re.MULTILINE):
        raise NotNeeded("the loader keeps the moved token_map")

    def load_weights(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(model, *args, **kwargs)
        if model.token_map is None:
            return loaded
        moved = model.token_map.data.to(next(model.blocks.parameters()).device)
        model.token_map = type(model.token_map)(moved, requires_grad=False)
        return loaded and {*loaded, "token_map"}

    edits.wrap(medusa, "load_weights", load_weights)


def head_size(module: ModuleType, edits: Edits) -> None:
    medusa = need(module, "Medusa")
    source = inspect.getsource(medusa)
    if "org_num_embeddings" in source or not re.search(r"ParallelLMHead\(\s*config\.vocab_size", source):
        raise NotNeeded("the heads allow for a truncated vocabulary")

    def shrink(model: Any) -> None:
        for number, head in enumerate(model.lm_heads):
            if head.org_vocab_size != model.truncated_vocab_size:
                model.lm_heads[number] = type(head)(model.truncated_vocab_size, head.embedding_dim)

    edits.after(medusa, "__init__", shrink)


def draft_tp(module: ModuleType, edits: Edits) -> None:
    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        speculative = lookup(SimpleNamespace(**kwargs), "speculative_config", "vllm_config.speculative_config")
        kind = lookup(speculative, "draft_model_config.hf_config.model_type")
        if kind in DRIVER_ONLY_DRAFTS and speculative.draft_parallel_config.tensor_parallel_size > 1:
            draft = speculative.draft_parallel_config
            draft.world_size //= draft.tensor_parallel_size
            draft.tensor_parallel_size = 1
            registry.note("medusa-draft-tp", f"the {kind} draft runs on one rank: on more, the V0 engine deadlocks")
            if lookup(kwargs.get("vllm_config"), "device_config.device_type") == "cpu":
                edits.wrap(import_module("vllm.worker.cpu_worker").CPUWorker, "init_distributed_environment", join_once)
        return original(*args, **kwargs)

    def join_once(original: Callable[..., None], worker: Any) -> None:
        """A CPU worker ends its set-up with an all-reduce, which the draft's would do alone."""
        if not torch.distributed.is_initialized():
            original(worker)

    edits.wrap(module, "create_spec_worker", create)
