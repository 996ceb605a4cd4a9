"""Vocabulary padding for TP sizes that are not a power of two."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...patching.edits import Edits, need
from ...patching.patch import UnsupportedTarget
from ...patching.registry import registry


def apply(module: ModuleType, edits: Edits) -> None:
    embedding = need(module, "VocabParallelEmbedding")
    world_size, pad = need(module, "get_tensor_model_parallel_world_size"), need(module, "pad_vocab_size")
    signature = inspect.signature(embedding.__init__)
    if not {"num_embeddings", "padding_size"} <= signature.parameters.keys():
        raise UnsupportedTarget("VocabParallelEmbedding takes no num_embeddings and padding_size")

    def with_padding(call: inspect.BoundArguments) -> inspect.BoundArguments:
        call.apply_defaults()
        given = call.arguments
        size, step = 1 if given.get("disable_tp") else world_size(), given["padding_size"]
        base = given.get("org_num_embeddings") or given["num_embeddings"]
        if pad(base, step) % size or pad(given["num_embeddings"] - base, step) % size:
            given["padding_size"] = math.lcm(step, size)
            registry.note("vocab-padding", f"pads the vocabulary ({base} to {pad(base, given['padding_size'])})")
        return call

    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with edits.fall_back_on_error():
            call = with_padding(signature.bind(*args, **kwargs))
            args, kwargs = call.args, call.kwargs
        original(*args, **kwargs)

    edits.wrap(embedding, "__init__", build)
