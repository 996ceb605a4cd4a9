"""vLLM's fused norms and activations, which it switches off in the whole model when it compiles the language model."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...encoder.overrides import Override, overridden
from ...telemetry import shortcuts
from .config_view import VllmConfigView

NORMS_HOME = "vllm.model_executor.layers.layernorm"
HOMES = (NORMS_HOME, "vllm.model_executor.layers.activation")
FUSED, PLAIN = "vllm_c", "native"


class FusedOps:
    """Inside `in_force`, the norms and activations among `modules` run as vLLM runs them with `--enforce-eager`."""

    def __init__(self, modules: Collection[Any], engine: VllmConfigView) -> None:
        from vllm.platforms import current_platform

        compiles = engine.get("compilation_config.mode", "compilation_config.level") and current_platform.is_cuda()
        refused = engine.get("compilation_config.custom_ops") or ()
        self._overrides: list[Override] = [
            Override(op, "_forward_method", op.forward_cuda)
            for op in (modules if compiles else ())
            if "_forward_method" in vars(op) and _has_kernel(op) and f"-{getattr(op, 'name', '')}" not in refused
        ]
        self._ir = sys.modules.get("vllm.ir.op") if compiles else None  # later releases choose a norm's kernel there
        self._norms = [
            op
            for name, op in (self._ir.IrOp.registry.items() if self._ir else ())
            if "norm" in name and op.get_priority() == [PLAIN] and FUSED in op.impls and f"-{name}" not in refused
        ]
        self._serves_a_module = bool(self._overrides or (self._norms and any(map(_is_vllms_op, modules))))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with overridden(self._overrides), ExitStack() as stack:
            if self._serves_a_module:
                shortcuts.took(shortcuts.FUSED_KERNELS)
            for op in self._norms:
                stack.enter_context(op.set_priority([FUSED, PLAIN]))
            if self._ir is not None and hasattr(self._ir, "enable_torch_wrap"):
                stack.enter_context(self._ir.enable_torch_wrap(False))  # only a compiler needs it
            yield


def _is_vllms_op(module: Any) -> bool:
    return type(module).__module__ in HOMES


def _has_kernel(op: Any) -> bool:
    """Return whether `op` has a CUDA kernel. Gemma's norm has none: in eager mode it compiles itself on first use."""
    return op.forward_cuda.__module__ in HOMES and "Gemma" not in op.forward_cuda.__qualname__
