"""vLLM 0.35 and later: lets quantized layers be built as on an H100, so that `plan` can judge their shapes.

Only the choice of a kernel changes. A layer whose kernel is a compiled one raises once its weights have loaded.
"""

from __future__ import annotations

from typing import Any, NoReturn

LINEAR_TABLES = ("", "INT8_", "FP8_", "FP8_BLOCK_", "WFP8A16_")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    """`verify` tells a missing kernel from a fault by the word libcuda."""
    raise NotImplementedError("the CPU stand-in can build this quantized layer but not run it: that needs libcuda")


class BuildOnlyKernel:
    """Takes the place of CUDA's linear kernels, which between them take any shape that is in whole groups."""

    process_weights_after_loading = apply_weights = _refuse
    w_zp_name = property(_refuse)  # what GPTQ reads first
    is_supported = staticmethod(lambda *_: (True, None))
    executed_activation_key = staticmethod(lambda key: key)
    input_quant_key = staticmethod(lambda: None)

    def __init__(self, config: Any, *_: Any, **__: Any) -> None:
        self.config = config

    @staticmethod
    def can_implement(config: Any) -> tuple[bool, str | None]:
        group = getattr(config, "group_size", -1)
        if 0 < group < config.full_weight_shape[0] and (inputs := config.partition_weight_shape[0]) % group:
            return False, f"a shard's {inputs} inputs are not divisible by the group size, {group}"
        return True, None


class _H100:
    """The platform, as the modules that choose kernels see it."""

    is_cpu = staticmethod(lambda: False)
    is_cuda = is_cuda_alike = supports_fp8 = staticmethod(lambda: True)

    def __init__(self, platform: Any) -> None:
        self.platform = platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self.platform, name)

    def get_device_capability(self, *_: Any) -> Any:
        from vllm.platforms.interface import DeviceCapability

        return DeviceCapability(9, 0)

    def has_device_capability(self, wanted: int | tuple[int, int], *_: Any) -> bool:
        return wanted <= 90 if isinstance(wanted, int) else wanted <= (9, 0)


def _as_on_cuda(module: Any) -> None:
    module.current_platform = _H100(module.current_platform)


def _linear_kernels(module: Any) -> None:
    """Keep only the kernels that are written in PyTorch, which do run."""
    module.torch.ops._C.static_scaled_fp8_quant = _refuse  # it merges the scales of fused per-tensor layers
    for kind in LINEAR_TABLES:
        table, cpu = getattr(module, f"_POSSIBLE_{kind}KERNELS", {}), module.PlatformEnum.CPU
        table[cpu] = [*(kernel for kernel in table.get(cpu, ()) if "Torch" in kernel.__name__), BuildOnlyKernel]


def _expert_kernels(module: Any) -> None:
    """Have vLLM choose between Marlin and Triton by its own rules, and stop before it repacks weights for them."""
    module.backend_to_kernel_cls = _only_marlin_and_triton(module.backend_to_kernel_cls)
    vars(module).update({name: _refuse for name in vars(module) if name.endswith("_moe_kernel_format")})
    if hasattr(module, "current_platform"):
        _as_on_cuda(module)


def _only_marlin_and_triton(classes_of: Any) -> Any:
    return lambda backend: classes_of(backend) if backend.name in ("MARLIN", "TRITON") else []


_LAYERS = "model_executor.layers"
HOOKS = {
    "model_executor.kernels.linear": _linear_kernels,
    **{f"{_LAYERS}.fused_moe.oracle.{name}": _expert_kernels for name in ("fp8", "int8", "int_wna16")},
    **{f"{_LAYERS}.fused_moe.experts.{name}_moe": _as_on_cuda for name in ("marlin", "triton")},
    **{f"{_LAYERS}.quantization.{name}": _as_on_cuda for name in ("auto_awq", "moe_wna16", "utils.marlin_utils")},
}
