"""What the host says about a tower that it wants split."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from .attend import Kernel

GRAPHED_ITEMS = 10
GRAPHED_TRANSFORMERS_ITEMS = 4  # these towers often return every layer's output


class Options(NamedTuple):
    owner: str  # the patch that asks, for the records
    mode: str = "auto"
    device: torch.device | None = None  # where the tower will run, if it is not there yet
    graphed_items: int = GRAPHED_ITEMS
    # An engine gives all ranks the same input, batches items as it likes, and measures memory in the first call.
    in_engine: bool = True
    kernel: Kernel | None = None  # for attention among packed patches
    # It is told once an engine's tower has fallen back to stock's code.
    on_error: Callable[[Exception], None] = lambda _: None
