"""cuDNN's attention, inside CUDA graphs.

On Hopper it is a quarter faster than torch's other kernels, but importing vLLM switches it off. It takes 50 ms to
plan each new shape, so it is used only where the shapes are fixed.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .. import pytree
from ..validate.randomness import noise
from ..validate.tolerances import HALF_KERNELS, is_close

HOPPER = 9


class CudnnAttention(TorchFunctionMode):
    """Sends unmasked attention to cuDNN. A layout is validated on first use, which has to be before the capture."""

    def __init__(self) -> None:
        super().__init__()
        self._is_valid: dict[Hashable, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and len(pytree.tensors((args, options))) == len(args) == 3:
            layout = (*((x.shape, x.stride(), x.dtype, x.storage_offset() % 8) for x in args), *options.items())
            if layout not in self._is_valid:
                self._is_valid[layout] = _validate(args, options)
            if self._is_valid[layout]:
                with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                    return func(*args, **options)
        return func(*args, **options)


def _validate(tensors: Any, options: dict[str, Any]) -> bool:
    """Compare cuDNN with the default kernel on noise. The output's layout counts too, since the caller may view it."""
    q = tensors[0]
    if q.dtype not in (torch.float16, torch.bfloat16) or torch.cuda.get_device_capability(q.device)[0] != HOPPER:
        return False
    if options.get("dropout_p") or not torch.backends.cuda.flash_sdp_enabled():  # then the user has picked a kernel
        return False
    copies: list[Any] = []
    for number, x in enumerate(tensors):
        offset = x.storage_offset() % 8 + 64 * number  # aligned alike, with other values in each
        span = offset + 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))
        copies.append(noise((span,), x.dtype, x.device).as_strided(x.shape, x.stride(), offset))
    want = F.scaled_dot_product_attention(*copies, **options)
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            got = F.scaled_dot_product_attention(*copies, **options)
    except RuntimeError:  # it has no kernel for them
        return False
    return (
        is_close(got, want, HALF_KERNELS)
        and got.transpose(1, 2).is_contiguous() == want.transpose(1, 2).is_contiguous()
    )
