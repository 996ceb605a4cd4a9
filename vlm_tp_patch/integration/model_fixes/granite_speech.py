"""Fixes Granite Speech's encoder, which takes a softmax over one rank's shard of a column-parallel output."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...patching.edits import Edits, need
from ...patching.patch import NotNeeded
from . import probes


def softmax(module: ModuleType, edits: Edits) -> None:
    encoder_class = need(module, "GraniteSpeechCTCEncoder")
    if not _normalizes_what_the_layer_returns(encoder_class):
        raise NotNeeded("the softmax does not get the layer's output as it is")

    def gather(encoder: Any) -> None:
        """Gather the output. Both layers keep their shards, so weights load and save as on stock."""
        if getattr(encoder.out, "gather_output", None) is False:
            encoder.out.gather_output, encoder.out_mid.input_is_parallel = True, False

    edits.after(encoder_class, "__init__", gather)


def _normalizes_what_the_layer_returns(encoder_class: Any) -> bool:
    x, columns, normalized = torch.zeros(1, 1, 2), torch.zeros(1, 1, 2), list[Any]()
    encoder = SimpleNamespace(
        input_linear=lambda x: x,
        layers=[lambda x, **_: x] * 2,
        num_layers=2,
        attention_dists=None,
        out=lambda _: (columns, None),
        softmax=normalized.append,
        out_mid=lambda _: (x.clone(), None),
    )
    with probes.of("Granite Speech's encoder"):
        encoder_class.forward(encoder, x)
    return any(tensor is columns for tensor in normalized)
