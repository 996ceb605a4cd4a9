"""Fixes `compute_logits` methods that use the logits without checking that this rank has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...patching.edits import Edits


def tolerate(edits: Edits, model_class: type, nothing: Callable[[], Any]) -> None:
    """Return `nothing()` on a rank without logits. Stock's code runs on zero rows, so each gather still happens."""

    def compute_logits(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        missing = False

        def fill_in(processor: Any, inputs: Any, logits: torch.Tensor | None) -> torch.Tensor:
            nonlocal missing
            if logits is not None:
                return logits
            missing = True
            return inputs[1].new_empty(0, processor.org_vocab_size)

        with model.logits_processor.register_forward_hook(fill_in):
            result = original(model, *args, **kwargs)
        return nothing() if missing else result

    edits.wrap(model_class, "compute_logits", compute_logits)
