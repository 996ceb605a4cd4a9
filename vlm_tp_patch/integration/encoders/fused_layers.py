"""Gives an encoder's MLPs, attention layers and LayerNorms their faster forwards."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...distributed.sync import cause
from ...encoder.fused.mlp import Mlp
from ...encoder.fused.ops import normalize
from ...encoder.fused.rotary_attention import RotaryAttention
from ...encoder.overrides import Override, overridden
from ...encoder.validate import tolerances
from ...encoder.validate.clone import random_weights
from ...encoder.validate.randomness import noise
from ...patching.edits import Edits
from ...telemetry import shortcuts
from ...telemetry.events import TowerEvents
from ...telemetry.records import NO_PADDING, RUNS_AS_STOCK
from ..compat.collectives import all_reduces_skipped
from ..compat.fused_ops import NORMS_HOME
from ..compat.layers import is_plain_linear

LAYER_NORM = nn.LayerNorm.forward
CHANGED_OUTPUT = "that changed its output in validation"
MIN_NORM_VALUES = 2**23  # outside a CUDA graph: below it the GPU waits for the CPU


class FusedLayers:
    def __init__(self, edits: Edits, events: TowerEvents) -> None:
        self.edits, self.events = edits, events
        self._norm_matches: dict[Hashable, bool] = {}  # by kind, whether our kernel has given stock's result

    def overrides(self, modules: Iterable[nn.Module]) -> list[Override]:
        found = []
        for module in modules:
            if (attention := RotaryAttention.of(module)) and sum(map(_is_known_linear, module.children())) == 2:
                found.append(Override(module, "forward", partial(self._run_attention, attention)))
            elif mlp := Mlp.of(module, _is_known_linear):
                found.append(Override(module, "forward", partial(self._run_mlp, mlp)))
            elif _is_layer_norm(module):
                found.append(Override(module, "forward", partial(self._run_norm, module)))
        return found

    def _run_norm(self, norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Use our kernel where its slower launch is hidden. The first call of a kind compiles it, outside any graph."""
        with self.edits.fall_back_on_error():
            x: Any = args[0] if len(args) == 1 and not kwargs else None
            if _is_layer_norm(norm) and _suits_tensor_cores(x) and x.is_contiguous() and x.dtype == norm.weight.dtype:
                code = getattr(vars(norm).get("_forward_method"), "__func__", None), type(norm).forward
                kind = code, norm.normalized_shape, x.dtype, norm.bias is None
                is_captured = torch.cuda.is_current_stream_capturing()
                if kind not in self._norm_matches and not is_captured:
                    self._norm_matches[kind] = self._validate_norm(norm, x)
                if self._norm_matches.get(kind) and (is_captured or x.numel() >= MIN_NORM_VALUES):
                    shortcuts.took(shortcuts.FUSED_KERNELS)
                    return normalize(x, norm)
        return type(norm).forward(norm, *args, **kwargs)

    def _validate_norm(self, norm: Any, like: torch.Tensor) -> bool:
        if not (matches := _gives_stocks_result(norm, like)):
            self.events.fell_back(f"{type(norm).__name__} {RUNS_AS_STOCK}", CHANGED_OUTPUT)
        return matches

    def _run_mlp(self, mlp: Mlp, *args: Any, **kwargs: Any) -> Any:
        fast = None
        with self.edits.fall_back_on_error():
            if len(args) == 1 and not kwargs and _suits_tensor_cores(args[0]) and mlp.is_unchanged():
                if not (mlp.is_validated or torch.cuda.is_current_stream_capturing()):
                    self._validate_mlp(mlp, args[0])
                fast = mlp.prepare(args[0])
        return fast() if fast else mlp.stock(*args, **kwargs)

    def _validate_mlp(self, mlp: Mlp, like: torch.Tensor) -> None:
        reason = _validate(mlp, like)
        if mlp.is_unaligned and not mlp.pads:
            self.events.fell_back(f"{type(mlp.module).__name__} {NO_PADDING}", reason)
        if mlp.gelu and not mlp.fuses:
            self.events.fell_back(f"{type(mlp.module).__name__}'s GELU {RUNS_AS_STOCK}", reason)

    def _run_attention(self, attention: RotaryAttention, *args: Any, **kwargs: Any) -> Any:
        fast = None
        with self.edits.fall_back_on_error():
            arguments = attention.arguments(args, kwargs)
            if arguments and _suits_tensor_cores(arguments["x"]):
                if not (attention.is_validated or torch.cuda.is_current_stream_capturing()):
                    self._validate_attention(attention, arguments)
                fast = attention.prepare(arguments) if attention.fuses else None
        return fast() if fast else attention.stock(*args, **kwargs)

    def _validate_attention(self, attention: RotaryAttention, like: dict[str, Any]) -> None:
        reason = _validate(attention, like)
        if not attention.fuses:
            self.events.fell_back(f"{type(attention.module).__name__}'s RoPE {RUNS_AS_STOCK}", reason)


def _validate(layer: Mlp | RotaryAttention, like: Any) -> str:
    """Return the reason to give for whatever `layer` does not switch on."""
    try:
        with all_reduces_skipped():
            layer.validate(like)
    except Exception as error:
        return f"its validation raised {cause(error)}"
    return CHANGED_OUTPUT


def _is_layer_norm(module: nn.Module) -> bool:
    """Return whether it is torch's or vLLM's own, with weights."""
    kind = type(module)
    is_torchs = kind is nn.LayerNorm and kind.forward is LAYER_NORM
    is_vllms = (kind.__module__, kind.__name__) == (NORMS_HOME, "LayerNorm") and hasattr(module, "normalized_shape")
    return (is_torchs or is_vllms) and module.weight is not None


def _gives_stocks_result(norm: Any, like: torch.Tensor) -> bool:
    """Compare on random weights, and on rows whose mean is not zero, which tell a LayerNorm from an RMSNorm."""
    x = (noise((8, *like.shape[-len(norm.normalized_shape) :]), device=like.device) + 1).to(like.dtype)
    with overridden(random_weights(norm, x.device, keep_dtypes=True)):
        return tolerances.is_close(normalize(x, norm), type(norm).forward(norm, x), tolerances.HALF_KERNELS)


def _is_known_linear(layer: nn.Module) -> bool:
    """Rule out other libraries' subclasses, which may do more than validation shows."""
    return is_plain_linear(layer) and type(layer).forward.__module__.startswith(("torch.", "vllm."))


def _suits_tensor_cores(x: Any) -> bool:
    is_half = type(x) is torch.Tensor and x.dtype in (torch.float16, torch.bfloat16)
    return is_half and x.is_cuda and x.dim() > 1 and x.numel() > 0 and not torch.is_autocast_enabled()
