"""Corrects type annotations that are wrong in stock."""

from __future__ import annotations

import os
import pkgutil
import typing
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Optional

import torch
import wrapt

from ...patching.edits import Edits, need
from ...patching.modules import MODELS, source_path
from ...patching.patch import NotNeeded


def logits(module: ModuleType, edits: Edits) -> None:
    def correct(function: Any) -> bool:
        wrong = getattr(function, "__annotations__", {}).get("return") is torch.Tensor
        if wrong:
            edits.set_item(function.__annotations__, "return", Optional[torch.Tensor])
        return wrong

    @edits.fall_back_on_error()
    def correct_models(models: ModuleType) -> None:
        for value in list(vars(models).values()) if edits.active else ():
            if isinstance(value, type):
                correct(vars(value).get("compute_logits"))

    processor = need(module, "LogitsProcessor")
    if not correct(need(processor, "forward")):
        raise NotNeeded("LogitsProcessor already says that its logits may be None")
    correct(need(processor, "_get_logits"))
    for found in pkgutil.iter_modules([os.path.dirname(source_path(MODELS) or "")]):
        wrapt.register_post_import_hook(correct_models, f"{MODELS}.{found.name}")


def token_ids(module: ModuleType, edits: Edits) -> None:
    output = need(module, "CompletionOutput")
    if typing.get_origin(output.__annotations__.get("token_ids")) is not tuple:
        raise NotNeeded("CompletionOutput.token_ids is not annotated as a tuple")
    edits.set_item(output.__annotations__, "token_ids", Sequence[int])
    edits.set_item(output.__init__.__annotations__, "token_ids", Sequence[int])
    edits.set(output.__dataclass_fields__["token_ids"], "type", Sequence[int])
