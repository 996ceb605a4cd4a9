"""Captures the CUDA graphs of a model's encoder at start-up, and those of its replica. Every rank does, in step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ....distributed.sync import Unsupported, all_gather_values, run_or_fall_back
from ....encoder.cuda_graph.blocks import BlockGraphs
from ....encoder.cuda_graph.functions import Context
from ....encoder.cuda_graph.graph import on_side_stream
from ....encoder.cuda_graph.tuning import MIN_BUDGET, on_each_rank, reason_for, tune
from ....encoder.validate.user_hooks import all_hook_tables, foreign_hooks
from ....telemetry.records import NO_GRAPHS
from ...compat import collectives, sample
from ...compat.config_view import VllmConfigView
from ...compat.layers import encoder_parts, treats_rows_alike
from ...compat.vllm_group import VllmGroup
from ..native.encoder import native_encoder_of
from . import HOOKED, EncoderGraphs
from .whole_encoder import Inputs, Samples, WholeEncoderGraphs, make_manager

SAMPLE_PIXELS = 700 * 700  # several windows of any tower


class Capture:
    """Spends one `budget` of bytes. `encode` is the model's eager encoder, which the caller's overrides enclose."""

    def __init__(self, model: nn.Module, config: VllmConfigView, encode: Callable[..., Any], budget: int) -> None:
        self.model, self.config, self.encode, self.budget = model, config, encode, budget
        self.group, self.parts, self.taken = VllmGroup(config), encoder_parts(model), 0
        self.device = torch.empty(0, device=config.get("device_config.device")).device
        self._image_blocks: set[nn.Module] = set()  # the lists that a sample image has passed through
        native = native_encoder_of(model)
        self._splits_tiles = bool(native and "image" in native.tower_calls.with_tiles)
        self._has_full_towers = bool(native and not native.on_replica)

    def for_the_model(self, graphs: EncoderGraphs) -> None:
        """Where tiles can be data-parallel, vLLM's graphs would prevent that, so they serve only a single tile."""
        if obstacle := next(filter(None, all_gather_values(self.group, self._obstacle())), ""):
            return graphs.events.fell_back(f"it {NO_GRAPHS}", obstacle) if graphs.blocks else None
        self._observe(graphs)
        self._capture(graphs, self._has_full_towers, max_whole_sizes=1 if self._splits_tiles else None)

    def for_the_replica(self, graphs: EncoderGraphs, like: EncoderGraphs) -> None:
        """The replica has not run yet, but its blocks get the same arguments as the shard's."""
        observed = {each.blocks: each.observed for each in like.blocks}
        for each in graphs.blocks:
            each.observed, each.in_group = observed.get(each.blocks, {}), _alone
        if not any(all_gather_values(self.group, self._obstacle())):
            self._capture(graphs, runs_alone=True, max_whole_sizes=0 if self._splits_tiles else None)

    def _obstacle(self) -> str:
        if self.budget < MIN_BUDGET:
            return f"the KV cache can spare {self.budget / 1e6:.0f} MB"
        return HOOKED if foreign_hooks(all_hook_tables(nn.ModuleList(self.parts))) else ""

    def _capture(self, graphs: EncoderGraphs, runs_alone: bool, max_whole_sizes: int | None) -> None:
        for each in graphs.blocks:
            each.stop_observing()
        if max_whole_sizes != 0 and self._image_blocks:
            try:
                graphs.whole = self._capture_whole(runs_alone, max_whole_sizes)
            except Unsupported as reason:
                graphs.events.fell_back(f"its whole call {NO_GRAPHS}", str(reason))
        for each in graphs.blocks:
            if not (graphs.whole and each.blocks in self._image_blocks) or self._splits_tiles:
                tuned = each.capture(self.group, self.budget - self.taken, self._capturing(runs_alone))
                self.taken += tuned.nbytes
                if tuned.reason:
                    graphs.events.fell_back(f"{each.name} {NO_GRAPHS}", tuned.reason)
        graphs.put_in_use(self.group, runs_alone)

    def _capture_whole(self, runs_alone: bool, max_sizes: int | None) -> WholeEncoderGraphs | None:
        def prepare() -> WholeEncoderGraphs | None:
            manager = make_manager(self.model, self.config.vllm_config, self.device)
            if manager is None or not all(map(treats_rows_alike, self.parts)):
                return None
            contexts = self._capturing(runs_alone), _alone if runs_alone else nullcontext
            layers = sum(map(len, self._image_blocks))  # type: ignore[arg-type]
            return WholeEncoderGraphs(manager, self.encode, self.parts, self._samples, self.group, *contexts, layers)

        whole = on_each_rank(self.group, prepare)
        if whole is None:
            return None
        whole.sizes = whole.sizes[:max_sizes]
        whole.replayed, nbytes, reason = tune(whole, self.group, self.budget - self.taken)
        if reason:
            raise Unsupported(reason)
        self.taken += nbytes
        return whole if whole.replayed else None

    def _observe(self, graphs: EncoderGraphs) -> None:
        """Encode a sample, since a runner may not have profiled the encoder. Two images show the batch axis.

        With vLLM's data flag each rank needs its own two.
        """
        if not (graphs.blocks and sample.is_possible()):
            return
        calls: dict[BlockGraphs, int] = {each: each.num_observed_calls for each in graphs.blocks}
        count = 2 * (self.group.world_size if self.config.asks_for_data else 1)

        def prepare() -> list[Inputs]:
            images = [self._processor.image(SAMPLE_PIXELS)] if self._processor.takes("image") else []
            return sample.batches(images * count, self.device)

        def run() -> None:
            for inputs in on_each_rank(self.group, prepare):
                self.encode(**inputs)
            self._image_blocks = {each.blocks for each in graphs.blocks if each.num_observed_calls > calls[each]}

        def do_without(error: Exception) -> None:
            graphs.events.fell_back(f"its whole call {NO_GRAPHS}", f"for a sample image, {reason_for(error)}")

        run_or_fall_back(self.group, run, lambda: None, do_without)

    def _capturing(self, runs_alone: bool) -> Context:
        """Return the context of a capture. In vLLM's, its custom all-reduce learns the addresses that graphs use."""
        from vllm.distributed.parallel_state import graph_capture

        return on_side_stream if runs_alone or self.group.world_size == 1 else partial(graph_capture, self.device)

    @cached_property
    def _processor(self) -> sample.Processor:
        return sample.Processor(self.config.get("model_config"))

    @cached_property
    def _samples(self) -> Samples:
        return Samples.make(self._processor, self._processor.takes("video"))


@contextmanager
def _alone() -> Iterator[None]:
    """Run as a TP group of one, and refuse any other collective."""
    with collectives.single_rank_group(), collectives.collectives_forbidden():
        yield
