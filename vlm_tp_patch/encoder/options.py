"""How a patch, or `parallelize()`, wants a tower to be run."""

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
    in_engine: bool = True  # an engine measures its memory in the first call, and must outlive our errors
    kernel: Kernel | None = None  # for attention among packed patches
    on_error: Callable[[Exception], None] = lambda _: (
        None
    )  # called once an engine's tower has gone back to stock's code
