"""Fixes Medusa's logits, token map and draft ranks."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...patching.edits import Edits, need
from ...patching.patch import NotNeeded, UnsupportedTarget
from ...patching.registry import registry
from ..compat.introspection import lookup
from . import missing_logits, probes

DRIVER_ONLY_DRAFTS = ("medusa", "mlp_speculator")
PROBE_VOCABULARY, PROBE_KEPT = 8, 4


class _ProbeHead(torch.nn.Module):
    """A replacement for ParallelLMHead, which needs a process group."""

    def __init__(self, num_embeddings: int, embedding_dim: int, **options: Any) -> None:
        super().__init__()
        self.org_vocab_size, self.embedding_dim = options.get("org_num_embeddings") or num_embeddings, embedding_dim
        self.weight = torch.nn.Parameter(torch.empty(num_embeddings, embedding_dim))


def _probe_model(module: ModuleType) -> Any:
    """Build a tiny Medusa with a truncated vocabulary, on the meta device."""
    config = SimpleNamespace(hidden_size=2, num_hidden_layers=1, num_heads=1)
    config.vocab_size, config.truncated_vocab_size = PROBE_VOCABULARY, PROBE_KEPT
    with Edits() as temporary, torch.device("meta"):
        temporary.set(module, "ParallelLMHead", _ProbeHead)
        temporary.set(module, "LogitsProcessor", torch.nn.Identity)
        return module.Medusa(**probes.config_argument(module.Medusa.__init__, config))


def logits(module: ModuleType, edits: Edits) -> None:
    medusa = need(module, "Medusa")
    bare = SimpleNamespace(logits_processor=lambda *_, **__: None, lm_heads=[None], token_map=[0], orig_vocab_size=1)
    in_logits = probes.crashes(need(medusa, "compute_logits"), bare, hidden_states=[None])
    in_sample = hasattr(medusa, "sample") and probes.crashes(medusa.sample, bare, logits=[])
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
    with probes.of("Medusa's loader"):
        probe = _probe_model(module)
        reported = probe.load_weights([("token_map", torch.arange(PROBE_KEPT, device="cpu"))])  # None in old releases
        is_right = probe.token_map.is_meta and (reported is None or "token_map" in reported)
    if is_right:
        raise NotNeeded("the loader moves token_map to the model's device, and reports it")

    def load_weights(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(model, *args, **kwargs)
        if model.token_map is None:
            return loaded
        moved = model.token_map.data.to(next(model.blocks.parameters()).device)
        model.token_map = type(model.token_map)(moved, requires_grad=False)
        return None if loaded is None else {*loaded, "token_map"}

    edits.wrap(medusa, "load_weights", load_weights)


def head_size(module: ModuleType, edits: Edits) -> None:
    medusa = need(module, "Medusa")
    with probes.of("Medusa's constructor"):
        sizes = {head.org_vocab_size for head in _probe_model(module).lm_heads}
    if sizes == {PROBE_KEPT}:
        raise NotNeeded("the heads allow for a truncated vocabulary")
    if sizes != {PROBE_VOCABULARY}:
        raise UnsupportedTarget("Medusa's heads are built neither for the full vocabulary nor for the truncated one")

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
        """Skip the draft's set-up: a CPU worker ends it with an all-reduce, which the draft would do alone."""
        if not torch.distributed.is_initialized():
            original(worker)

    edits.wrap(module, "create_spec_worker", create)
