"""Where a block of vLLM's leaves a CUDA graph: at its all-reduces, and at its attention among packed tokens."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...encoder.cuda_graph.piecewise import AllReduce, BreakHandler, GraphBreaks
from ...encoder.overrides import Override, overridden
from ...patching.edits import Edits
from .collectives import collectives_forbidden

ATTENTION = "vllm.model_executor.layers.attention.mm_encoder_attention", "MMEncoderAttention"


def find() -> GraphBreaks:
    """For blocks that run in the TP group of this moment. Any other collective raises Unsupported inside."""
    from vllm.distributed import parallel_state

    group = parallel_state.get_tp_group()
    all_reduce = AllReduce(group.all_reduce)

    @contextmanager
    def gaps(leave: BreakHandler, with_attention: bool) -> Iterator[None]:
        attention = getattr(sys.modules.get(ATTENTION[0]), ATTENTION[1], None) if with_attention else None
        swaps: list[Any] = [Override(parallel_state, "_TP", group)]
        swaps += [Override(group, "all_reduce", partial(leave, all_reduce))] * (group.world_size > 1)
        with collectives_forbidden(), overridden(swaps), Edits() as edits:
            if attention is not None:
                stock = attention.forward
                edits.set(attention, "forward", lambda layer, *args, **kw: leave(partial(stock, layer), *args, **kw))
            yield

    return gaps
