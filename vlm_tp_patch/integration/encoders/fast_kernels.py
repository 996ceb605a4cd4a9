"""The patch `fast-kernels`: fused norms and activations, faster MLPs and CUDA graphs, for encoders that are no Tower.

They are applied for each call of the model's encoder, so the language model, the weights and whatever loads or
saves them stay as stock has them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.group import OutOfStep
from ...distributed.sync import cause, run_at_startup, run_or_fall_back
from ...encoder.cuda_graph.block_graphs import MIN_BUDGET, BlockGraphs
from ...encoder.fused.mlp import Mlp
from ...encoder.overrides import Override, apply_overrides, is_our_override, overridden
from ...encoder.tower import tower_of
from ...patching.edits import Edits
from ...patching.modules import source_path
from ...patching.patch import Absent
from ...patching.registry import registry
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS, NO_PADDING, RUNS_AS_STOCK
from ..compat import encoder_runner, graph_breaks, sample
from ..compat.collectives import single_rank_group
from ..compat.config_view import VllmConfigView
from ..compat.fused_ops import FusedOps
from ..compat.layers import holds_quantized, is_plain_linear, language_parts
from ..compat.vllm_group import VllmGroup
from ..model_build.stages import ModelBuild, add_stage
from ..worker import memory
from .native.encoder import replica_of

PATCH, ATTRIBUTE = "fast-kernels", "_vlm_tp_kernels"
SAMPLE_SIZE = 1792, 1792  # as many patches as the largest graph takes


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
        memory.reserve(model, memory.Reservation(edits, kernels.capture))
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
        self.block_graphs: list[BlockGraphs] = []
        self._fused_ops: FusedOps | None = None  # None before the first call
        self._mlp_overrides: list[Override] = []

    def run(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `stock` with the fast kernels. They send what stock's do, so one rank may drop them alone."""
        encode = functools.partial(stock, *args, **kwargs)

        def fast() -> Any:
            with self.in_force():
                return encode()

        if not self.edits.active:
            return encode()
        return run_or_fall_back(VllmGroup(self.config), fast, encode, self.edits.fail)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Enclose a call of the encoder. If the set-up fails, the patch is rolled back and the call goes on."""
        with ExitStack() as stack:
            with self.edits.fall_back_on_error():
                if self.edits.active:
                    fused_ops = self._fused_ops or self._find_modules()
                    blocks = [override for graphs in self.block_graphs for override in graphs.overrides()]
                    stack.enter_context(fused_ops.in_force())
                    stack.enter_context(overridden(filter(self._may_apply, [*self._mlp_overrides, *blocks])))
            yield

    def _may_apply(self, override: Override) -> bool:
        """Leave a forward that is already overridden, unless the replica's kernels take over from the shard's."""
        current = vars(override.owner).get("forward")
        is_the_shards = isinstance(current, functools.partial) and is_our_override(current)
        return current is None or (self.is_replicas and is_the_shards)

    def drop_graphs(self, reason: str) -> None:
        for graphs in self.block_graphs:
            if graphs.sizes:
                graphs.drop(reason)

    def capture(self, budget: int) -> int:
        """Capture CUDA graphs for the blocks that have run, and for their replica. Return the bytes that they hold."""
        from vllm.distributed import get_pp_group

        if not (get_pp_group().is_first_rank and torch.cuda.is_available()):
            return 0
        if self._fused_ops is None and self.config.allows_graphs:
            self._encode_a_sample(budget)
        replica = replica_of(self.model)
        if not (replica and self.of_replica and replica.is_filled) or replica.has_other_layers():
            return self._capture_blocks(budget, self.in_force)

        @contextmanager
        def on_replica() -> Iterator[None]:
            with replica.active(), self.in_force():
                yield

        observed = {graphs.blocks: graphs for graphs in self.block_graphs}
        with on_replica(), single_rank_group():  # the replica has not run yet, but its blocks get the same arguments
            for graphs in self.of_replica.block_graphs:
                if graphs.blocks in observed:
                    graphs.observe_like(observed[graphs.blocks], graph_breaks.find())
        taken = self._capture_blocks(budget, self.in_force)
        return taken + self.of_replica._capture_blocks(budget - taken, on_replica)

    def _capture_blocks(self, budget: int, as_in_a_call: Callable[[], AbstractContextManager[None]]) -> int:
        group, taken = VllmGroup(self.config), 0

        def capture(graphs: BlockGraphs) -> tuple[int, set[int]]:
            with as_in_a_call():
                return graphs.capture(budget - taken), graphs.sizes

        for graphs in self.block_graphs:
            (held, _), sizes = run_at_startup(group, functools.partial(capture, graphs), itemgetter(1), "capturing")
            taken += held
            graphs.keep(set.intersection(*sizes))
            with as_in_a_call():
                graphs.snapshot()
        return taken

    def _encode_a_sample(self, budget: int) -> None:
        """Run the encoder, which some model runners leave out of their profiling. Two images show the batch axis."""
        from PIL import Image

        if not (sample.is_possible() and self.config.multimodal.get_limit_per_prompt("image")):
            return
        if budget < MIN_BUDGET:
            return self.events.fell_back(f"it {NO_GRAPHS}", f"the KV cache can spare {budget / 1e6:.0f} MB")
        device = next(self.model.parameters()).device

        def prepare() -> Any:
            return sample.item_of(self.config.get("model_config"), Image.new("RGB", SAMPLE_SIZE, "grey"))

        def do_without(error: Exception) -> None:
            self.events.fell_back(f"it {NO_GRAPHS}", f"a sample image raised {cause(error)}")

        group = VllmGroup(self.config)
        try:
            item, _ = run_at_startup(group, prepare, what="preparing a sample image")
        except OutOfStep:
            raise
        except Exception as error:
            return do_without(error)
        run_or_fall_back(group, lambda: sample.encode(self.model, [item, item], device), list, do_without)

    def _find_modules(self) -> FusedOps:
        """Find the MLPs, the blocks and the fusable ops. Not before the first call: LoRA replaces layers."""
        modules = dict(self.model.named_modules(memo=set(language_parts(self.model))))
        for name, module in modules.items():
            if mlp := Mlp.of(module, _is_known_linear):
                self._mlp_overrides.append(Override(module, "forward", functools.partial(self._run_mlp, mlp)))
            if self.config.allows_graphs and isinstance(module, nn.ModuleList) and _are_graphable_blocks(module):
                if not any(name.startswith(f"{outer.name}.") for outer in self.block_graphs):
                    self.block_graphs.append(BlockGraphs(name, module, self.events, graph_breaks.find, self.edits.fail))
        self._fused_ops = FusedOps(modules.values(), self.config)
        return self._fused_ops

    def _run_mlp(self, mlp: Mlp, *args: Any, **kwargs: Any) -> Any:
        fast = None
        with self.edits.fall_back_on_error():
            if len(args) == 1 and not kwargs and _suits_tensor_cores(args[0]) and mlp.is_unchanged():
                if not (mlp.is_validated or torch.cuda.is_current_stream_capturing()):
                    self._validate_mlp(mlp, args[0])
                fast = mlp.prepare(args[0])
        return fast() if fast else mlp.stock(*args, **kwargs)

    def _validate_mlp(self, mlp: Mlp, like: torch.Tensor) -> None:
        reason = "that changed its output in validation"
        try:
            with graph_breaks.find()(lambda _, x: x, False):
                mlp.validate(like)
        except Exception as error:
            reason = f"its validation raised {cause(error)}"
        if mlp.is_unaligned and not mlp.pads:
            self.events.fell_back(f"{type(mlp.module).__name__} {NO_PADDING}", reason)
        if mlp.gelu and not mlp.fuses:
            self.events.fell_back(f"{type(mlp.module).__name__}'s GELU {RUNS_AS_STOCK}", reason)


def _is_known_linear(layer: nn.Module) -> bool:
    """Rule out other libraries' subclasses, which may do more than validation shows."""
    return is_plain_linear(layer) and type(layer).forward.__module__.startswith(("torch.", "vllm."))


def _suits_tensor_cores(x: Any) -> bool:
    is_half = type(x) is torch.Tensor and x.dtype in (torch.float16, torch.bfloat16)
    return is_half and x.is_cuda and x.dim() > 1 and x.numel() > 0 and not torch.is_autocast_enabled()


def _are_graphable_blocks(blocks: nn.ModuleList) -> bool:
    """Rule out quantized layers, which may scale by all of their rows, and LoRA, which goes by the step's requests."""
    inner = list(blocks.modules())
    is_plain = not any(holds_quantized(layer) or "LoRA" in type(layer).__name__ for layer in inner)
    return len(blocks) > 1 and is_plain and sum(map(is_plain_linear, inner)) > 2 * len(blocks)  # more than an MLP's
