"""Where a block of vLLM's leaves a CUDA graph: at its all-reduces, and at its attention among packed tokens."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...encoder.cuda_graph.piecewise import Gaps, Leave
from ...patching.edits import Edits
from .collectives import collectives_forbidden, tp_group_replaced_by

ATTENTION = "vllm.model_executor.layers.attention.mm_encoder_attention", "MMEncoderAttention"


def find() -> Gaps:
    """For blocks that run in the TP group of this moment. Any other collective raises Unsupported inside."""
    from vllm.distributed import parallel_state

    group = parallel_state.get_tp_group()

    @contextmanager
    def gaps(leave: Leave, with_attention: bool) -> Iterator[None]:
        attention = getattr(sys.modules.get(ATTENTION[0]), ATTENTION[1], None) if with_attention else None
        breaking = copy.copy(group)
        if group.world_size > 1:
            breaking.all_reduce = partial(leave, group.all_reduce)
        with collectives_forbidden(), tp_group_replaced_by(breaking), Edits() as edits:
            if attention is not None:
                stock = attention.forward
                edits.set(attention, "forward", lambda layer, *args, **kw: leave(partial(stock, layer), *args, **kw))
            yield

    return gaps
