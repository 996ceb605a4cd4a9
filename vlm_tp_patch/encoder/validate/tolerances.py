"""Every tolerance of the encoder's validations, and the one comparison. All are relative L2 errors."""

from __future__ import annotations

import torch

from ...distributed.sync import Unsupported

LAYER = 5e-6  # one float32 layer; rounding alone stays near 1e-6
TOWER = 1e-5  # a float32 tower, or a layer deep inside one
TF32 = 2e-3  # one layer on a GPU that may use TensorFloat-32; one that mixes its columns is off by a tenth or more
HALF_KERNELS = 1e-2  # between two half-precision kernels, such as those for two sizes of input
HALF_PRECISION_RATIO = 1.5  # the most that our error against float32 may be, as a multiple of stock's
DISTINCT = 1e-3  # how far apart two items' outputs must be for a mix-up to show


def is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float = LAYER, absolute: float = 0.0) -> bool:
    """Tell whether `got` has `want`'s shape and dtype, and is within `tolerance` or an `absolute` L2 error of it.

    Integers have to be equal. NaN and infinity never pass.
    """
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if not want.is_floating_point():
        return torch.equal(got, want)
    if want.element_size() < 4:  # a norm would overflow
        got, want = got.float(), want.float()
    return bool((got - want).norm() <= max(absolute, tolerance * want.norm()) < torch.inf)


def check_close(got: torch.Tensor, want: torch.Tensor, tolerance: float = LAYER) -> None:
    """Raise Unsupported unless `is_close`."""
    if not is_close(got, want, tolerance):
        raise Unsupported("it gave a different result in validation")
