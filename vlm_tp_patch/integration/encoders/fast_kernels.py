"""Faster kernels for the encoders that no other patch rebuilds: fused norms and activations, faster MLPs, CUDA graphs.

They are swapped in for each call of the model's encoder, so the language model, the weights and whatever loads or
saves them stay as stock has them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...distributed.group import OutOfStep
from ...distributed.sync import cause, run_at_startup, run_or_fall_back
from ...encoder.cuda_graph.block_graphs import BlockGraphs
from ...encoder.fused.mlp import Mlp
from ...encoder.overrides import Override, overridden
from ...encoder.tower import tower_of
from ...patching.edits import Edits
from ...patching.modules import source_path
from ...patching.patch import Absent
from ...patching.registry import registry
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_GRAPHS, NO_PADDING, RUNS_AS_STOCK
from ..compat import graph_breaks, sample
from ..compat.config_view import VllmConfigView
from ..compat.fused_ops import FusedOps
from ..compat.layers import holds_quantized, is_plain_linear, language_parts
from ..compat.vllm_group import VllmGroup
from ..model_build.stages import ModelBuild, add_stage
from ..worker import memory

PATCH, ATTRIBUTE = "fast-kernels", "_vlm_tp_kernels"
ENCODE = ("embed_multimodal", "get_multimodal_embeddings")  # its earlier name
SAMPLE_SIZE = 1792, 1792  # as many patches as the largest graph takes
FEWEST_BYTES = 2**28  # to spare for a sample: the libraries keep about 100 MB of a try, even if no graph is kept


def apply(loader: ModuleType, edits: Edits) -> None:
    if source_path(memory.WORKER) is None:
        raise Absent("this vLLM has no V1 engine, and does not compile")

    def stage(build: ModelBuild, proceed: Callable[[], nn.Module]) -> nn.Module:
        engine, model = build.config, proceed()
        method = next((name for name in ENCODE if hasattr(model, name)), None)
        if engine.multimodal is None or method is None or any(map(tower_of, model.modules())):
            return model
        if engine.kernel_obstacle:
            registry.note(PATCH, f"{PATCH} leaves the encoder as it is: {engine.kernel_obstacle}")
            return model
        kernels = vars(model)[ATTRIBUTE] = FastKernels(model, engine, edits)
        stock = getattr(model, method)

        @functools.wraps(stock)
        def encode(*args: Any, **kwargs: Any) -> Any:
            return kernels.run(functools.partial(stock, *args, **kwargs))

        setattr(model, method, encode)
        memory.claim(edits, model, kernels.capture, memory.HELD)
        return model

    add_stage(loader, edits, stage, optional=True)


def fast_kernels_of(model: Any) -> FastKernels | None:
    return getattr(model, ATTRIBUTE, None)


class FastKernels:
    def __init__(self, model: nn.Module, engine: VllmConfigView, edits: Edits) -> None:
        self.model, self.engine, self.edits = model, engine, edits
        self.journal = TowerEvents(PATCH, "the encoder")
        self.stacks: list[BlockGraphs] = []
        self._fused: FusedOps | None = None
        self._mlps: dict[nn.Module, Callable[..., Any]] = {}  # -> its forward

    def run(self, encode: Callable[[], Any]) -> Any:
        """Call stock's `encode` with the faster kernels. They send what stock's do, so one rank may drop them alone."""

        def fast() -> Any:
            with ExitStack() as swaps:
                with self.edits.fall_back_on_error():
                    swaps.enter_context(self.in_force())
                return encode()

        return (
            run_or_fall_back(VllmGroup(self.engine), fast, encode, self.edits.fail) if self.edits.active else encode()
        )

    @contextmanager
    def in_force(self) -> Iterator[None]:
        fused = self._fused or self._survey()
        swaps = [Override(mlp, "forward", forward) for mlp, forward in self._mlps.items() if "forward" not in vars(mlp)]
        with fused.in_force(), overridden([*swaps, *(swap for stack in self.stacks for swap in stack.swaps())]):
            yield

    def capture(self, spare: int) -> int:
        """Graphs for the stacks that have run. Returns the bytes that they hold."""
        from vllm.distributed import get_pp_group

        if not (get_pp_group().is_first_rank and torch.cuda.is_available()):
            return 0
        if self._fused is None and self.engine.allows_graphs:
            self._encode_a_sample(spare)
        taken = 0

        def capture(stack: BlockGraphs) -> int:
            with self.in_force():
                return stack.capture(spare - taken)

        for stack in self.stacks:
            step = functools.partial(capture, stack)
            held, sizes = run_at_startup(VllmGroup(self.engine), step, lambda _: stack.sizes, "capturing")  # noqa: B023
            taken += held
            stack.keep(set.intersection(*sizes))
            with self.in_force():
                stack.note()
        return taken

    def _encode_a_sample(self, spare: int) -> None:
        """Some model runners leave the encoder out of their profiling run. Two images show which axis counts them."""
        from PIL import Image

        if not (sample.is_possible() and self.engine.multimodal.get_limit_per_prompt("image")):
            return
        if spare < FEWEST_BYTES:
            return self.journal.fell_back(f"it {NO_GRAPHS}", f"the KV cache can spare {spare / 1e6:.0f} MB")
        device = next(self.model.parameters()).device

        def prepare() -> Any:
            return sample.item_of(self.engine.get("model_config"), Image.new("RGB", SAMPLE_SIZE, "grey"))

        def do_without(error: Exception) -> None:
            self.journal.fell_back(f"it {NO_GRAPHS}", f"a sample image raised {cause(error)}")

        group = VllmGroup(self.engine)
        try:
            item, _ = run_at_startup(group, prepare, what="preparing a sample image")
        except OutOfStep:
            raise
        except Exception as error:
            return do_without(error)
        run_or_fall_back(group, lambda: sample.encode(self.model, [item, item], device), list, do_without)

    def _survey(self) -> FusedOps:
        """In the first call, when the weights are loaded and LoRA has replaced its layers."""
        modules = dict(self.model.named_modules(memo=set(language_parts(self.model))))
        for name, module in modules.items():
            if mlp := Mlp.of(module, _is_known_linear):
                self._mlps[module] = functools.partial(self._run_mlp, mlp)
            if self.engine.allows_graphs and isinstance(module, nn.ModuleList) and _is_stack(module):
                if not any(name.startswith(f"{outer.name}.") for outer in self.stacks):
                    self.stacks.append(BlockGraphs(name, module, self.journal, graph_breaks.find, self.edits.fail))
        self._fused = FusedOps(modules.values(), self.engine)
        return self._fused

    def _run_mlp(self, mlp: Mlp, *args: Any, **kwargs: Any) -> Any:
        fast = None
        with self.edits.fall_back_on_error():
            if len(args) == 1 and not kwargs and _suits_tensor_cores(args[0]) and mlp.is_as_found():
                if not (mlp.is_tried or torch.cuda.is_current_stream_capturing()):
                    self._try_out(mlp, args[0])
                fast = mlp.prepare(args[0])
        return fast() if fast else mlp.stock(*args, **kwargs)

    def _try_out(self, mlp: Mlp, like: torch.Tensor) -> None:
        reason = "that changed its output in a trial"
        try:
            with graph_breaks.find()(lambda _, x: x, False):
                mlp.try_out(like)
        except Exception as error:
            reason = f"its trial raised {cause(error)}"
        if mlp.is_unaligned and not mlp.pads:
            self.journal.fell_back(f"{type(mlp.module).__name__} {NO_PADDING}", reason)
        if mlp.gelu and not mlp.fuses:
            self.journal.fell_back(f"{type(mlp.module).__name__}'s GELU {RUNS_AS_STOCK}", reason)


def _is_known_linear(layer: nn.Module) -> bool:
    """Another library's subclass may do more than it shows in a trial."""
    return is_plain_linear(layer) and type(layer).forward.__module__.startswith(("torch.", "vllm."))


def _suits_tensor_cores(x: Any) -> bool:
    is_half = type(x) is torch.Tensor and x.dtype in (torch.float16, torch.bfloat16)
    return is_half and x.is_cuda and x.dim() > 1 and x.numel() > 0 and not torch.is_autocast_enabled()


def _is_stack(blocks: nn.ModuleList) -> bool:
    """A quantized layer may scale by all of its rows, and a LoRA layer goes by the step's requests."""
    inner = list(blocks.modules())
    is_plain = not any(holds_quantized(layer) or "LoRA" in type(layer).__name__ for layer in inner)
    return len(blocks) > 1 and is_plain and sum(map(is_plain_linear, inner)) > 2 * len(blocks)  # more than an MLP's
