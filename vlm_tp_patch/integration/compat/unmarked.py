"""Finds the towers in a release whose models don't mark them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from .config_view import VllmConfigView
from .layers import is_linear


def towers(model: nn.Module, engine: VllmConfigView) -> list[nn.Module]:
    """The largest parts with a linear layer that lie beside the decoder's blocks, which have the KV cache.

    `get_language_model()` would not do: some models keep their tower in what it returns.
    """

    def search(module: nn.Module) -> Iterator[nn.Module]:
        if not engine.has_state(module):
            if module is not model and any(map(is_linear, module.modules())):
                yield module
        elif not isinstance(module, nn.ModuleList):
            for child in module.children():
                yield from search(child)

    return list(search(model))
