"""Stops start-up unless all ranks run the same shim, with the same versions and settings."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ... import settings
from ...build_id import build_id
from ...encoder.inspect.plans import PLANS
from ...patching.edits import Edits, need
from ...patching.modules import version
from ...patching.patch import FAILED, UNSUPPORTED
from ...patching.registry import registry

TIMEOUT = timedelta(seconds=15)  # for a rank that has already joined the groups


class RankMismatch(RuntimeError):
    """The ranks are not set up alike."""


def apply(module: ModuleType, edits: Edits) -> None:
    """Compare the ranks through torch.distributed's store: a rank without the shim would not join a collective."""
    groups = need(module, "get_tp_group"), need(module, "get_pp_group")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        store, mismatch, local = None, None, dict[str, str]()
        with edits.fall_back_on_error():
            if dist.is_initialized() and dist.get_world_size() > 1:
                store = dist.distributed_c10d._get_default_store()
                try:
                    local = _facts()
                finally:  # or the peers would take this rank for one without the shim
                    store.set(f"vlm_tp_patch/{dist.get_rank()}", json.dumps(local))
        result = original(*args, **kwargs)  # creating the groups waits for all their members
        with edits.fall_back_on_error():
            if local:
                mismatch = _first_mismatch(store, local, sorted({rank for group in groups for rank in group().ranks}))
        if mismatch:
            raise RankMismatch(mismatch)
        return result

    edits.wrap(module, "initialize_model_parallel", initialize)


def _first_mismatch(store: Any, local: dict[str, str], ranks: list[int]) -> str | None:
    for rank in ranks:
        try:
            store.wait([f"vlm_tp_patch/{rank}"], TIMEOUT)
        except RuntimeError:
            return (
                f"rank {dist.get_rank()} runs vlm_tp_patch, but rank {rank} does not. "
                f"Install it on every machine, and check that {settings.SWITCH} is not 0 there."
            )
        remote = json.loads(store.get(f"vlm_tp_patch/{rank}"))
        for key, value in local.items() if remote else ():
            if remote.get(key) != value:
                return f"ranks differ in {key}: rank {dist.get_rank()} has {value}, rank {rank} has {remote.get(key)}"
    return None


def _facts() -> dict[str, str]:
    facts = {
        "vlm_tp_patch version": build_id(),
        **registry.settings.rank_facts(),
        "load-check": "off" if registry.state("load-check") in (FAILED, UNSUPPORTED) else "on",
        "registered plans": repr(sorted(PLANS.items())),
    }
    return facts | {f"{package} version": version(package) or "none" for package in ("vllm", "timm", "transformers")}
