"""The stage of model building that pads a model which stock can't build, or says why it can't be padded."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType

from torch import nn

from ...context import scoped
from ...distributed.sync import Unsupported, run_at_startup
from ...patching.edits import Edits
from ...patching.patch import APPLIED
from ...patching.registry import registry
from ...telemetry.records import summary_of
from ..compat.vllm_group import VllmGroup
from ..model_build import rebuild
from ..model_build.stages import ModelBuild, Proceed, add_stage
from . import counts, fault, loading, plan, refusal, trial
from .counts import Changes
from .decide import PATCH, head_plan_of, needs_padding_to_pass
from .refusal import Refusal

NOT_A_KNOWN_COUNT = "it pads only attention, gated delta nets, MLPs and experts"
_is_building: ContextVar[bool] = ContextVar("a model may build its language model by the same function", default=False)


def apply(loader: ModuleType, edits: Edits) -> None:
    def stage(build: ModelBuild, proceed: Proceed) -> nn.Module:
        group = heads = None
        with edits.fall_back_on_error():
            heads = head_plan_of(build.model_config)
            group = VllmGroup(build.config) if registry.state(PATCH) == APPLIED and not _is_building.get() else None
        if group is None or group.world_size == 1:
            return proceed()
        with scoped(_is_building, True):
            return _Builder(build, proceed, group).model(heads.changes if heads else {})

    add_stage(loader, edits, stage)


class _ShardingFault(Exception):
    """The model can be built for one rank, but not for all. Its text names the layer and the count."""


class _Builder:
    def __init__(self, build: ModelBuild, proceed: Proceed, group: VllmGroup) -> None:
        self.build, self.proceed, self.group, self.size = build, proceed, group, group.world_size
        self.free_the_attempt = rebuild.checkpoint(build.config.get("compilation_config"))

    def model(self, head_changes: Changes) -> nn.Module:
        """Return stock's model if the heads fit and stock can build it, and else the padded one. Raises Refusal."""
        model_config, stocks_fault = self.build.model_config, ""
        if not head_changes:
            try:
                return self._attempt(self.proceed, {})
            except _ShardingFault as error:
                stocks_fault = str(error)
            self.free_the_attempt()  # out here, where no traceback holds it
        changes = plan.with_widths(self.build, head_changes, self.size)
        faults = refusal.heads_at_fault(model_config, self.size) or refusal.cut_heads(model_config, self.size)
        faults += refusal.widths_at_fault(model_config, self.size, changes)
        try:
            return self._padded(changes)
        except Unsupported as error:
            reason = str(error)
        except _ShardingFault as error:
            reason = f"even then {error}"
        self.free_the_attempt()
        if head_changes and not needs_padding_to_pass(model_config, self.size):
            if not trial.failure(self.build, {}, self.size):  # then stock may not shard what those counts stand for
                delattr(model_config, counts.HEAD_PLAN)
                registry.note(PATCH, f"{refusal.does_not_divide(self.size, faults)}, and it is not padded: {reason}")
                return self.proceed()
        text = refusal.does_not_divide(self.size, faults) if faults else stocks_fault
        raise Refusal.of(model_config, text, reason, self._sizes_that_work())

    def _padded(self, changes: Changes) -> nn.Module:
        build = self.build
        padding, peers = run_at_startup(self.group, partial(self._plan, changes), lambda own: own.changes, PATCH)
        if any(peer != changes for peer in peers):
            raise RuntimeError(f"the ranks differ in what they have to pad: {list(map(counts.describe, peers))}")
        model_config = counts.padded(build.model_config, changes)

        def construct() -> nn.Module:
            with trial.building_padded(build, model_config, changes):
                return self.proceed(build.with_configs(model_config=model_config))

        model = self._attempt(construct, changes)
        loading.pad_on_loading(model, padding, build.model_config.hf_text_config)
        if hasattr(build.loader, "record_metadata_for_reloading"):  # a reload restores the recorded weight loaders
            build.loader.record_metadata_for_reloading(model)
        vars(model)[plan.ATTRIBUTE] = padding.cost
        if self.group.rank == 0:
            registry.note(PATCH, padding.cost.describe())
        return model

    def _plan(self, changes: Changes) -> plan.Plan:
        if reason := refusal.obstacle(self.build.config, self.build.model_config, changes):
            raise Unsupported(reason)
        if not changes:
            is_cut = refusal.cut_heads(self.build.model_config, self.size)
            raise Unsupported("its quantization's groups lie across the ranks' heads" if is_cut else NOT_A_KNOWN_COUNT)
        try:
            return plan.make(self.build, changes, self.size, self.group.coordinator.device)
        except Unsupported:
            raise
        except Exception as error:
            text = summary_of(error) if str(error) else fault.locate(error, 1)
            raise Unsupported(f"it can't be built to find what to pad ({text[:200]})") from error

    def _attempt(self, construct: Callable[[], nn.Module], changes: Changes) -> nn.Module:
        """Return `construct()`. Raise _ShardingFault if it fails as it would on every rank, for want of padding."""
        model = None
        try:
            model = construct()
            trial.check_shards(model, self.size)
            return model
        except fault.SHAPE_ERRORS as error:
            is_in_a_layer = model is not None or fault.is_in_a_constructor(error)
            on_all_ranks = trial.failure(self.build, changes, self.size) if is_in_a_layer else None
            if on_all_ranks and not trial.failure(self.build, changes, 1):
                raise _ShardingFault(fault.locate(error, self.size).rstrip(".")) from error
            if model is None:
                raise
            return model  # it is a tower's group, which padding is not for

    def _sizes_that_work(self) -> list[int]:
        if trial.failure(self.build, {}, 1):  # some constructors can't run on the meta device
            return refusal.sizes_that_divide(self.build.model_config)
        sizes = (size for size in refusal.LISTED_SIZES if not refusal.heads_at_fault(self.build.model_config, size))
        return [size for size in sizes if size == 1 or size != self.size and not trial.failure(self.build, {}, size)]
