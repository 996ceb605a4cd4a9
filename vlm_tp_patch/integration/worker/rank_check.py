"""Makes sure that all ranks run the same shim and take the same decisions."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ... import __version__, settings
from ...distributed.group import Group
from ...distributed.sync import run_at_startup
from ...encoder.inspect.plans import PLANS
from ...patching.edits import Edits, need
from ...patching.modules import NEWEST_TESTED, is_untested, version
from ...patching.patch import FAILED, UNSUPPORTED
from ...patching.registry import registry
from ...telemetry import events
from ...telemetry.log import log
from ...telemetry.records import summary_of
from ..compat.config_view import VllmConfigView
from ..compat.introspection import arguments
from ..compat.loading import ModelBuilding
from ..compat.vllm_group import VllmGroup
from ..encoders import data_flag
from ..model_build import rebuild, summary

PATIENCE = timedelta(seconds=15)  # for a rank that has already joined the groups
AFTER_LOADING = timedelta(minutes=15)  # a draft is built after the target's weights are read, at each rank's own pace


class RankMismatch(RuntimeError):
    """The ranks are not set up alike."""


def rank_check(module: ModuleType, edits: Edits) -> None:
    """Goes through torch.distributed's store: a rank without the shim would not join a collective."""
    groups = need(module, "get_tp_group"), need(module, "get_pp_group")

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        store, mismatch, mine = None, None, dict[str, str]()
        with edits.fall_back_on_error():
            if dist.is_initialized() and dist.get_world_size() > 1:
                store = dist.distributed_c10d._get_default_store()
                try:
                    mine = _facts()
                finally:  # or the peers would take this rank for one without the shim
                    store.set(f"vlm_tp_patch/{dist.get_rank()}", json.dumps(mine))
        result = original(*args, **kwargs)  # forming the groups waits for all their members
        with edits.fall_back_on_error():
            if mine:
                mismatch = _first_mismatch(store, mine, sorted({rank for group in groups for rank in group().ranks}))
        if mismatch:
            raise RankMismatch(mismatch)
        return result

    edits.wrap(module, "initialize_model_parallel", initialize)


def _first_mismatch(store: Any, mine: dict[str, str], ranks: list[int]) -> str | None:
    for rank in ranks:
        try:
            store.wait([f"vlm_tp_patch/{rank}"], PATIENCE)
        except RuntimeError:
            return (
                f"rank {dist.get_rank()} runs vlm_tp_patch, but rank {rank} does not. "
                f"Install it on every machine, and check that {settings.SWITCH} is not 0 there."
            )
        theirs = json.loads(store.get(f"vlm_tp_patch/{rank}"))
        for key, value in mine.items() if theirs else ():
            if theirs.get(key) != value:
                return f"ranks differ in {key}: rank {dist.get_rank()} has {value}, rank {rank} has {theirs.get(key)}"
    return None


def _facts() -> dict[str, str]:
    facts = {
        "vlm_tp_patch version": __version__,
        **registry.settings.rank_facts(),
        "load-check": "off" if registry.state("load-check") in (FAILED, UNSUPPORTED) else "on",
        "registered plans": repr(sorted(PLANS.items())),
    }
    return facts | {f"{package} version": version(package) or "none" for package in ("vllm", "timm", "transformers")}


def load_check(module: ModuleType, edits: Edits) -> None:
    seam = ModelBuilding(module)

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            given = arguments(original, *args, **kwargs)
            engine, is_part_of_another = VllmConfigView(seam.config(given)), VllmConfigView().vllm_config is not None
            ranks = VllmGroup(engine) if dist.is_initialized() else Group()
            is_first = not is_part_of_another and not (dist.is_initialized() and dist.get_rank())
        except Exception as error:
            edits.fail(error)
            with rebuild.as_stock():
                return original(*args, **kwargs)

        def import_the_class() -> type:  # which applies that model's patches
            return seam.model_class(given)

        def construct() -> Any:
            model_class, broken = run_at_startup(
                ranks, import_the_class, lambda _: _broken_patches(), "finding the model"
            )
            _roll_back_together(broken)
            data_flag.check_data_mode(engine, model_class, rebuild.is_stock())
            with engine.loading():
                return original(*args, **kwargs)

        def build() -> tuple[Any, dict[str, list[str]]]:
            # A rank that fails anywhere in it says so here, to peers that may be waiting in any exchange inside.
            with registry.notes.listening() as notes:
                return run_at_startup(ranks, construct, what="building the model")[0], notes

        if is_part_of_another:
            return build()[0]
        if is_first:
            _say_if_untested()
        if engine.get("speculative_config"):
            ranks.barrier(AFTER_LOADING)
        model, notes = rebuild.build_or_stock(ranks, build, engine.get("compilation_config"))
        try:
            if is_first:
                events.publish(summary.of(model, engine, ranks.world_size, notes))
        except Exception as error:  # this rank alone is here, and the model is built
            if registry.settings.strict:
                edits.fail(error)
            log().warning("what is done for this model can't be described: %s", summary_of(error))
        return model

    edits.wrap(module, seam.function, initialize)


def _say_if_untested() -> None:
    if is_untested():
        text = (
            "vLLM %s is untested: the newest tested release is %d.%d. Run `vlm-tp-patch verify` before you rely on it"
        )
        log().warning(text, version("vllm"), *NEWEST_TESTED)


def _broken_patches() -> dict[str, tuple[str, str]]:
    return {r.name: (r.state, r.reason) for r in registry.status() if r.state in (FAILED, UNSUPPORTED)}


def _roll_back_together(broken: list[dict[str, tuple[str, str]]]) -> None:
    for rank, theirs in enumerate(broken):
        for name, (state, reason) in theirs.items():
            if registry.state(name) not in (FAILED, UNSUPPORTED):
                registry.give_up(name, state, f"on rank {rank}: {reason}")
    registry.enforce()
