"""Makes sure that all ranks run the same shim and take the same decisions."""

from __future__ import annotations

import json
from collections.abc import Callable
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import Any

import torch.distributed as dist

from ... import __version__, settings
from ...encoder.analysis.plans import PLANS
from ...hooks.edits import Edits, need
from ...hooks.patch import FAILED, UNSUPPORTED
from ...hooks.registry import registry
from ..compat.communicator import PATIENCE, VllmRanks, shared_store
from ..compat.introspection import arguments
from ..compat.options import Engine
from . import data_flag as engine


class RankMismatch(RuntimeError):
    """The ranks are not set up alike."""


def rank_check(module: ModuleType, edits: Edits) -> None:
    """Goes through torch.distributed's store: a rank without the shim would not join a collective."""
    groups = need(module, "get_tp_group"), need(module, "get_pp_group")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return original(*args, **kwargs)
        store, mine = shared_store(), _facts()
        store.set(f"vlm_tp_patch/{dist.get_rank()}", json.dumps(mine))
        result = original(*args, **kwargs)  # forming the groups waits for all their members
        for rank in sorted({rank for group in groups for rank in group().ranks}):
            try:
                store.wait([f"vlm_tp_patch/{rank}"], PATIENCE)
            except RuntimeError:
                raise RankMismatch(
                    f"rank {dist.get_rank()} runs vlm_tp_patch, but rank {rank} does not. "
                    f"Install it on every machine, and check that {settings.SWITCH} is not 0 there."
                ) from None
            theirs = json.loads(store.get(f"vlm_tp_patch/{rank}"))
            for key, value in mine.items():
                if theirs.get(key) != value:
                    raise RankMismatch(
                        f"ranks differ in {key}: rank {dist.get_rank()} has {value}, rank {rank} has {theirs.get(key)}"
                    )
        return result

    edits.wrap(module, "initialize_model_parallel", initialize)


def _facts() -> dict[str, str]:
    facts = {
        "vlm_tp_patch version": __version__,
        settings.MODE: registry.settings.mode,
        settings.SKIP: ",".join(registry.settings.skip) or "nothing",
        settings.STRICT: str(int(registry.settings.strict)),
        "load-check": "off" if registry.state("load-check") in (FAILED, UNSUPPORTED) else "on",
        "registered plans": repr(sorted(PLANS.items())),
    }
    for package in ("vllm", "timm", "transformers"):
        try:
            facts[f"{package} version"] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[f"{package} version"] = "none"
    return facts


def load_check(module: ModuleType, edits: Edits) -> None:
    resolve = need(module, "get_model_architecture")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = arguments(original, *args, **kwargs)
        config = given.get("vllm_config") or SimpleNamespace(**given)
        # Resolving the class imports its module, which applies that model's patches.
        model_class = given.get("model_class") or resolve(given.get("model_config") or config.model_config)[0]
        registry.refresh()
        _roll_back_together()
        engine.check_data_mode(Engine(config), model_class)
        outer, Engine.loading = Engine.loading, config
        try:
            return original(*args, **kwargs)
        finally:
            Engine.loading = outer

    edits.wrap(module, "initialize_model" if hasattr(module, "initialize_model") else "_initialize_model", initialize)


def _roll_back_together() -> None:
    broken = {r.name: (r.state, r.reason) for r in registry.status() if r.state in (FAILED, UNSUPPORTED)}
    for rank, theirs in enumerate(VllmRanks().exchange(broken) if dist.is_initialized() else ()):
        for name, (state, reason) in theirs.items():
            if registry.state(name) not in (FAILED, UNSUPPORTED):
                registry.give_up(name, state, f"on rank {rank}: {reason}")
    registry.enforce()
