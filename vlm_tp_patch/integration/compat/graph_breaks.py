"""Breaks a native block's CUDA graph at its all-reduces, and at its attention over packed tokens."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...encoder.cuda_graph.piecewise import AllReduce, BreakHandler, GraphBreaks
from ...patching.edits import Edits
from .collectives import collectives_forbidden, tp_group_replaced_by

ATTENTION = "vllm.model_executor.layers.attention.mm_encoder_attention", "MMEncoderAttention"


def find() -> GraphBreaks:
    """Return the breaks for blocks that run in the current TP group. Any other collective raises Unsupported."""
    from vllm.distributed import parallel_state

    coordinator = parallel_state.get_tp_group()

    @contextmanager
    def breaks(handler: BreakHandler, at_attention: bool) -> Iterator[None]:
        """`at_attention` edits a class, so it is only for the capture at start-up."""
        breaking = copy.copy(coordinator)
        if coordinator.world_size > 1:
            breaking.all_reduce = partial(handler, AllReduce(coordinator.all_reduce))
        attention = getattr(sys.modules.get(ATTENTION[0]), ATTENTION[1], None) if at_attention else None
        with collectives_forbidden(), tp_group_replaced_by(breaking), Edits() as edits:
            if attention is not None:
                stock = attention.forward
                edits.set(attention, "forward", lambda layer, *args, **kw: handler(partial(stock, layer), *args, **kw))
            yield

    return breaks
