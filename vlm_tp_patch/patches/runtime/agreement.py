"""Makes sure that all ranks run the same shim and take the same decisions."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ... import __version__, settings
from ...encoder.analysis.plans import PLANS
from ...encoder.ranks.group import Ranks
from ...encoder.ranks.protocol import at_start_up
from ...hooks.edits import Edits, need
from ...hooks.patch import FAILED, UNSUPPORTED
from ...hooks.registry import registry
from ...observe import journal
from ..compat.communicator import VllmRanks
from ..compat.introspection import arguments
from ..compat.loading import ModelBuilding
from ..compat.options import Engine
from . import data_flag, summary

PATIENCE = timedelta(seconds=15)  # for a rank that has already joined the groups
AFTER_LOADING = timedelta(minutes=15)  # a draft is built after the target's weights are read, at each rank's own pace


class RankMismatch(RuntimeError):
    """The ranks are not set up alike."""


def rank_check(module: ModuleType, edits: Edits) -> None:
    """Goes through torch.distributed's store: a rank without the shim would not join a collective."""
    groups = need(module, "get_tp_group"), need(module, "get_pp_group")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return original(*args, **kwargs)
        store, mine = dist.distributed_c10d._get_default_store(), _facts()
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
        **registry.settings.rank_facts(),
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
    seam = ModelBuilding(module)

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = arguments(original, *args, **kwargs)
        engine = Engine(seam.config(given))
        ranks = VllmRanks(engine) if dist.is_initialized() else Ranks()

        def import_the_class() -> type:  # which applies that model's patches
            model_class = seam.model_class(given)
            registry.refresh()
            return model_class

        def build() -> Any:
            model_class, broken = at_start_up(ranks, import_the_class, lambda _: _broken_patches(), "finding the model")
            _roll_back_together(broken)
            data_flag.check_data_mode(engine, model_class)
            with engine.loading():
                return original(*args, **kwargs)

        if engine.get("speculative_config"):
            ranks.meet(AFTER_LOADING)
        # A rank that fails anywhere in it says so here, to peers that may be waiting in any exchange inside.
        with registry.notes.listening() as notes:
            model = at_start_up(ranks, build, what="building the model")[0]
        is_part_of_another = Engine().config is not None
        if not is_part_of_another and not (dist.is_initialized() and dist.get_rank()):
            journal.publish(summary.of(model, engine, ranks.size, notes))
        return model

    edits.wrap(module, seam.function, initialize)


def _broken_patches() -> dict[str, tuple[str, str]]:
    return {r.name: (r.state, r.reason) for r in registry.status() if r.state in (FAILED, UNSUPPORTED)}


def _roll_back_together(broken: list[dict[str, tuple[str, str]]]) -> None:
    for rank, theirs in enumerate(broken):
        for name, (state, reason) in theirs.items():
            if registry.state(name) not in (FAILED, UNSUPPORTED):
                registry.give_up(name, state, f"on rank {rank}: {reason}")
    registry.enforce()
