"""Switches on vLLM's own CUDA graphs of a model's whole encoder, with our kernels inside them.

vLLM leaves them off (`cudagraph_mm_encoder`) because few models have been tested. So each graph is compared with the
model's eager encoder, and it serves only the kinds of input that were compared.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn

from ....distributed.group import Group
from ....distributed.sync import Unsupported, all_gather_values
from ....encoder.cuda_graph.functions import Context
from ....encoder.cuda_graph.graph import AddressGuard, warm_up
from ....encoder.cuda_graph.tuning import padded_size
from ....encoder.inspect.items import assign_items
from ....encoder.overrides import Override, overridden
from ....encoder.validate import precision, tolerances
from ....encoder.validate.dataflow import Reads
from ....patching.modules import source_path
from ....telemetry import shortcuts
from ...compat import sample
from ...compat.collectives import collectives_forbidden
from ...compat.encoder_runner import Item
from ...compat.introspection import attributes_read
from .samples import batch_for_each, several_items

HOME, FORWARD = "vllm.v1.worker.encoder_cudagraph", "encoder_cudagraph_forward"
CONFIG, ENCODE = "get_encoder_cudagraph_config", "embed_multimodal"
MODULE_TABLES = vars(nn.Module()).keys()
STEP = 128  # tokens between budgets; vLLM's finer ones are for calls that take a few milliseconds either way
IMAGE_PIXELS = [6000 * 1.6**power for power in range(15)]  # up to 2400x1800
Inputs = dict[str, Any]  # the keyword arguments of a model's encoder


def make_manager(model: Any, vllm_config: Any, device: torch.device) -> Any:
    """Return vLLM's manager for `model`, or None unless it has one graph for each budget and takes images."""
    if not (source_path(HOME) and getattr(model, "supports_encoder_cudagraph", False)):
        return None
    manager_class = import_module(HOME).EncoderCudaGraphManager
    if not hasattr(manager_class, "supports_batch"):  # earlier ones pack a call into several replays
        return None
    manager = manager_class(vllm_config, device, vllm_config.model_config.dtype, model)
    is_simple = len(manager.path_token_budgets) == 1 and not manager.config.capture_axes
    if not (is_simple and manager.supports_modality("image")):
        return None
    if vllm_config.compilation_config.encoder_cudagraph_max_frames_per_batch is None:
        manager.max_frames_per_batch = min(manager.max_frames_per_batch, manager.max_batch_size)  # each slows attention
    return manager


class Samples(NamedTuple):
    images: list[Item]
    videos: list[Item]

    @classmethod
    def make(cls, processor: sample.Processor, with_video: bool) -> Samples:
        videos = []
        with suppress(Exception):  # videos then run eagerly
            videos = [processor.video()] if with_video else []
        return cls([processor.image(pixels, seed) for seed, pixels in enumerate(IMAGE_PIXELS)], videos)


class WholeEncoderGraphs:
    """A `Region` whose sizes are vLLM's budgets, in the encoder's output tokens.

    `encode` is the model's eager encoder, and `parts` are its modules. Both ways run inside `in_group`.
    """

    def __init__(
        self,
        manager: Any,
        encode: Callable[..., Sequence[torch.Tensor]],
        parts: Sequence[nn.Module],
        samples: Samples,
        group: Group,
        capturing: Context,
        in_group: Context,
        num_layers: int,
    ) -> None:
        self.manager, self.parts, self.group, self.num_layers = manager, parts, group, num_layers
        self._encode, self._samples, self._capturing, self._in_group = encode, samples, capturing, in_group
        self._num_shares = group.world_size if manager.use_dp else 1  # with vLLM's data flag, a budget is for one rank
        self._tokens = [self._tokens_of(self._batch([item])) for item in samples.images]
        ((self._path, budgets),) = manager.path_token_budgets.items()
        coarse = [size for size in budgets if size % STEP == 0 or size in (budgets[0], budgets[-1])]
        is_on_a_grid = len(coarse) > len(budgets) / 3  # and not the multiples of an item, or a few of the user's
        self._grid = coarse if is_on_a_grid else budgets
        self._timed = batch_for_each(self._grid, self._tokens, manager.max_batch_size)
        self.sizes = list(self._timed)
        self.replayed: frozenset[int] = frozenset()
        self.reads = AddressGuard([])
        self.attributes: set[str] = set()  # of the model, that its eager encoder reads and a replay may not
        self._kinds: set[Hashable] = set()  # of the inputs that have passed validation
        self._tolerance = tolerances.HALF_KERNELS

    def serves(self, inputs: Inputs) -> bool:
        return _kind_of(inputs) in self._kinds and padded_size(self._grid, self._tokens_of(inputs)) in self.replayed

    def run(self, inputs: Inputs) -> tuple[torch.Tensor, ...]:
        hits = self.manager.graph_hits
        with self._in_group():
            outputs = tuple(self.manager.execute(dict(inputs)))
        if self.manager.graph_hits > hits:
            shortcuts.took(shortcuts.CUDA_GRAPHS)
        return outputs

    def timed_call(self, size: int, replays: bool) -> Callable[[], Any]:
        return partial(self.run if replays else self._run_eagerly, self._images(self._timed[size]))

    def capture(self, sizes: Sequence[int]) -> None:
        manager, reads, stock = self.manager, Reads(), getattr(self.manager.model, FORWARD)
        manager.token_budgets, manager.path_token_budgets = list(sizes), {self._path: list(sizes)}

        def forward(values: Inputs, **options: Any) -> torch.Tensor:
            """vLLM runs each size eagerly, and then captures it. With its data flag, ranks replay different sizes."""
            with self._in_group(), collectives_forbidden() if manager.use_dp else nullcontext():
                if torch.cuda.is_current_stream_capturing():
                    return stock(values, **options)
                if not reads.alive:
                    warm_up(lambda: stock(dict(values), **options), manager.device, reads)
                with reads:
                    return stock(values, **options)

        with overridden([Override(manager.model, FORWARD, forward)]), self._capturing():
            manager.capture(torch.cuda.graph_pool_handle())
        self.reads = AddressGuard(reads.alive.values())

    def fault_at(self, size: int) -> str:
        """At the largest size, several items of different sizes are compared too, and a video."""
        batches = [self._images(self._timed[size])]
        if size == self.manager.token_budgets[-1]:
            batches.append(self._images(several_items(self._tokens, size, min(5, self.manager.max_batch_size))))
            videos = [self._batch([video] * self._num_shares) for video in self._samples.videos]
            batches += [video for video in videos if self._tokens_of(video) <= size]
        for inputs in batches:
            hits = self.manager.graph_hits
            if not self._is_right(inputs):
                return "a replay gave other features than the eager encoder"
            if all(all_gather_values(self.group, self.manager.graph_hits > hits)):  # vLLM may have run it eagerly
                self._kinds.add(_kind_of(inputs))
            elif inputs is batches[0]:
                return "vLLM does not replay them"
        return self._plugins_method()

    def clear(self) -> None:
        self.manager.clear()
        self.replayed, self.reads = frozenset(), AddressGuard([])

    def _is_right(self, inputs: Inputs) -> bool:
        """Compare each item's features. Padding changes the kernels, whose rounding a deep tower may amplify.

        So a distance above any that has passed yet is judged against float32.
        """
        got = self.run(inputs)
        with attributes_read(self.manager.model) as names:
            stock = list(self._run_eagerly(inputs))
        self.attributes |= names - MODULE_TABLES
        distance = max(all_gather_values(self.group, _distance(got, stock)))
        if distance <= self._tolerance or distance == math.inf:
            return distance <= self._tolerance
        exact = precision.in_float32(lambda: torch.cat(list(self._run_eagerly(inputs))), self.parts, torch.cat(stock))
        verdicts = map(precision.is_same_result, got, stock, exact.split(list(map(len, stock))))
        if not all(all_gather_values(self.group, all(verdicts))):
            return False
        self._tolerance = tolerances.HALF_PRECISION_RATIO * distance
        return True

    def _plugins_method(self) -> str:
        """Refuse a subclass outside vLLM that changes the encoder but not its graphs, perhaps for some inputs only."""
        for kind in type(self.manager.model).__mro__:
            if CONFIG in vars(kind):
                break
            methods = sorted(name for name in {*self.attributes, ENCODE} if callable(vars(kind).get(name)))
            if methods and not kind.__module__.startswith("vllm."):
                return f"a replay would skip {kind.__name__}.{methods[0]}"
        return ""

    def _run_eagerly(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        with self._in_group():
            return self._encode(**inputs)

    def _tokens_of(self, inputs: Inputs) -> int:
        """Return the output tokens of the rank that has most, or 0 if no graph has room for its items."""
        specs = self.manager.model.get_encoder_cudagraph_item_specs(inputs)
        shares = assign_items([spec.input_size for spec in specs], self._num_shares)
        if max(map(len, shares)) > self.manager.max_batch_size:
            return 0
        return max(sum(specs[item].output_tokens for item in share) for share in shares)

    def _images(self, indices: Sequence[int]) -> Inputs:
        return self._batch([self._samples.images[index] for index in indices] * self._num_shares)

    def _batch(self, items: Sequence[Item]) -> Inputs:
        inputs, *others = sample.batches(items, self.manager.device)
        if others:
            raise Unsupported("vLLM does not encode its images together")
        return inputs


def _kind_of(inputs: Inputs) -> Hashable:
    """Return what tells images from videos and from precomputed features, and one format of pixels from another."""
    return frozenset((name, type(x), getattr(x, "dtype", None), getattr(x, "ndim", 0)) for name, x in inputs.items())


def _distance(got: Sequence[torch.Tensor], stock: Sequence[torch.Tensor]) -> float:
    """Return the largest relative L2 distance of an item's features. It is infinite for NaN, or another shape."""
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in stock]:
        return math.inf
    distances = [(a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30) for a, b in zip(got, stock)]
    return float(torch.stack(distances).nan_to_num(math.inf, math.inf).max())
