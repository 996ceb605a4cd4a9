"""The patch `fast-kernels`: fused norms and activations, faster MLPs and CUDA graphs, for encoders that are no Tower.

They are applied for each call of the model's encoder, so the language model, the weights and whatever loads or
saves them stay as stock has them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any

from torch import nn

from ...distributed.sync import run_at_startup, run_or_fall_back
from ...encoder.overrides import Override, apply_overrides, is_our_override, overridden
from ...encoder.replica import is_encoding_on_a_replica
from ...encoder.tower import tower_of
from ...encoder.validate.randomness import left_as_found
from ...patching.edits import Edits
from ...patching.modules import source_path
from ...patching.patch import Absent
from ...patching.registry import registry
from ...telemetry.events import TowerEvents
from ..compat import encoder_runner
from ..compat.config_view import VllmConfigView
from ..compat.fused_ops import FusedOps
from ..compat.layers import is_plain_linear, language_parts, treats_rows_alike
from ..compat.vllm_group import VllmGroup
from ..model_build.stages import ModelBuild, add_stage
from ..worker import memory
from .fused_layers import FusedLayers
from .graphs import EncoderGraphs
from .graphs.capture import Capture
from .native.encoder import native_encoder_of, replica_of

PATCH, ATTRIBUTE = "fast-kernels", "_vlm_tp_kernels"


def apply(loader: ModuleType, edits: Edits) -> None:
    if source_path(memory.WORKER) is None:
        raise Absent("this vLLM has no V1 engine, and does not compile")

    def stage(build: ModelBuild, proceed: Callable[[], nn.Module]) -> nn.Module:
        config, model = build.config, proceed()
        method = encoder_runner.model_method(model)
        if config.multimodal is None or method is None or any(map(tower_of, model.modules())):
            return model
        if config.kernel_obstacle:
            registry.note(PATCH, f"{PATCH} leaves the encoder as it is: {config.kernel_obstacle}")
            return model
        kernels = vars(model)[ATTRIBUTE] = FastKernels(model, config, edits)
        stock = getattr(model, method)
        apply_overrides(
            [Override(model, method, functools.update_wrapper(functools.partial(kernels.run, stock), stock))]
        )
        if replica := replica_of(model):
            replica.kernels = kernels.of_replica = FastKernels(replica.towers, config, edits, is_replicas=True)
        capture = functools.partial(kernels.capture, stock)
        memory.reserve(model, memory.Reservation(edits, capture, on_shutdown=kernels.graphs.free))
        return model

    add_stage(loader, edits, stage, optional=True)


def fast_kernels_of(model: Any) -> FastKernels | None:
    return getattr(model, ATTRIBUTE, None)


class FastKernels:
    """Serves the modules of `model` outside its language model.

    The towers' replica has a second FastKernels, for the same modules with other weights. While that is in force, its
    overrides take the place of the first's.
    """

    def __init__(self, model: nn.Module, config: VllmConfigView, edits: Edits, is_replicas: bool = False) -> None:
        self.model, self.config, self.edits, self.is_replicas = model, config, edits, is_replicas
        self.events = TowerEvents(PATCH, "the replica" if is_replicas else "the encoder")
        self.of_replica: FastKernels | None = None
        self.graphs = EncoderGraphs(self.events)
        self._fused_ops: FusedOps | None = None  # None before the first call
        self._layer_overrides: list[Override] = []

    def run(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `stock` with the fast kernels. They send what stock's do, so one rank may drop them alone.

        Graphs don't, so such a rank goes on replaying until the ranks have agreed that its encoder has changed.
        """
        encode = functools.partial(stock, *args, **kwargs)
        of_replica = self.of_replica if is_encoding_on_a_replica() else None
        graphs = (of_replica or self).graphs

        @contextmanager
        def in_force() -> Iterator[None]:
            with of_replica.in_force() if of_replica else nullcontext(), self.in_force():
                yield

        def give_up(error: Exception) -> None:
            for kernels in filter(None, (self, self.of_replica)):
                kernels.drop_graphs("the patch has failed")
            self.edits.fail(error)

        if not (self.edits.active or graphs.are_in_use):
            return encode()
        fast = functools.partial(graphs.encode, encode, {} if args else kwargs, in_force)
        return run_or_fall_back(VllmGroup(self.config), fast, encode, give_up)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Enclose a call of the encoder. If the set-up fails, the patch is rolled back and the call goes on."""
        with ExitStack() as stack:
            with self.edits.fall_back_on_error():
                if self.edits.active:
                    stack.enter_context((self._fused_ops or self._find_modules()).in_force())
                    stack.enter_context(overridden(filter(self._may_apply, self._layer_overrides)))
            stack.enter_context(overridden(filter(self._may_apply, self.graphs.begin_call())))
            yield

    def _may_apply(self, override: Override) -> bool:
        """Leave a forward that is already overridden, unless the replica's kernels take over from the shard's."""
        current = vars(override.owner).get("forward")
        is_the_shards = isinstance(current, functools.partial) and is_our_override(current)
        return current is None or (self.is_replicas and is_the_shards)

    def drop_graphs(self, reason: str) -> None:
        self.graphs.drop(reason)

    def capture(self, stock: Callable[..., Any], budget: int) -> int:
        """Capture CUDA graphs for the encoder `stock`, and for its replica. Return the bytes that they hold."""
        from vllm.distributed import get_pp_group

        if not (get_pp_group().is_first_rank and self.config.allows_graphs):
            return 0
        capture = Capture(self.model, self.config, stock, budget)
        with left_as_found(capture.device), self.in_force():
            if not self._holds_on_all_ranks(self.edits.active):
                return 0
            capture.for_the_model(self.graphs)
        encoder, replica = native_encoder_of(self.model), replica_of(self.model)
        if encoder and replica and self.of_replica:
            if self._holds_on_all_ranks(replica.is_filled and not replica.has_other_layers()):
                with left_as_found(capture.device), replica.active(), self.in_force():
                    if self._holds_on_all_ranks(self.edits.active):
                        capture.for_the_replica(self.of_replica.graphs, self.graphs)
            encoder.note_graphs(self.graphs.are_in_use, self.of_replica.graphs.are_in_use)
        return capture.taken

    def _holds_on_all_ranks(self, condition: bool) -> bool:
        return all(run_at_startup(VllmGroup(self.config), lambda: condition, bool, "capturing CUDA graphs")[1])

    def _find_modules(self) -> FusedOps:
        """Find the layers, the blocks and the fusable ops. Not before the first call: LoRA replaces layers."""
        modules = dict(self.model.named_modules(memo=set(language_parts(self.model))))
        for name, module in modules.items():
            if self.config.allows_graphs and isinstance(module, nn.ModuleList) and _are_graphable_blocks(module):
                self.graphs.add_blocks(name, module)
        blocks = {block for graphs in self.graphs.blocks for block in graphs.blocks}  # one may look like an MLP
        layers = [module for module in modules.values() if module not in blocks]
        self._layer_overrides = FusedLayers(self.edits, self.events).overrides(layers)
        self._fused_ops = FusedOps(modules.values(), self.config)
        return self._fused_ops


def _are_graphable_blocks(blocks: nn.ModuleList) -> bool:
    linears = sum(map(is_plain_linear, blocks.modules()))
    return len(blocks) > 1 and treats_rows_alike(blocks) and linears > 2 * len(blocks)  # more than an MLP's
