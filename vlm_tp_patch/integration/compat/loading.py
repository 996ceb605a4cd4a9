"""Reaches weight loaders, checkpoints and constructors on every release."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...patching.edits import Edits


def set_weight_loader(param: Any, loader: Callable[..., Any]) -> None:
    """Set a parameter's loader. vLLM's parameter classes keep it behind a property, read-only in older releases."""
    setattr(param, "_weight_loader" if hasattr(param, "_weight_loader") else "weight_loader", loader)


def stored_names(model_config: Any) -> list[str]:
    """Return a checkpoint's tensor names from its files' headers, here or on the hub. Empty if unreadable."""
    from safetensors import safe_open
    from vllm.transformers_utils import config as files

    folder = Path(model_config.model)
    read_headers = getattr(files, "get_safetensors_params_metadata", None)
    names = list(read_headers(model_config.model, revision=model_config.revision)) if read_headers else []
    for file in () if names else folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names += tensors.keys()
    for file in () if names else folder.glob("pytorch_model*.bin"):
        names += torch.load(file, map_location="meta", weights_only=True)
    return names


def count_as_compiled(edits: Edits) -> None:
    """Count one more compiled model: after building a model, vLLM warns unless that count has grown."""
    from vllm.compilation.counter import compilation_counter

    edits.set(compilation_counter, "num_models_seen", compilation_counter.num_models_seen + 1)


def keep_scalars_readable(edits: Edits) -> None:
    """Keep on the CPU what constructors read back: drop-path rates from `linspace`, and numbers in 0-d tensors."""

    def tensor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_number = len(args) == 1 and isinstance(args[0], (int, float))
        return original(*args, **{"device": "cpu", **kwargs} if is_number else kwargs)

    edits.wrap(torch, "linspace", lambda original, *args, **kwargs: original(*args, **{"device": "cpu", **kwargs}))
    edits.wrap(torch, "tensor", tensor)
