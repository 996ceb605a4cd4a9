"""Collects the shortcuts that one call of an encoder takes. Their names are public, as the label `shortcut`.

To count a new shortcut, name it here and call `took` where it runs.
"""

from __future__ import annotations

from contextvars import ContextVar

CUDA_GRAPHS, FUSED_KERNELS = "cuda_graphs", "fused_kernels"
DATA_PARALLEL, SEQUENCE_PARALLEL, TENSOR_PARALLEL = "data_parallel", "sequence_parallel", "tensor_parallel"
THREADED_PREPROCESSING, CONCURRENT_PREPROCESSING = "threaded_preprocessing", "concurrent_preprocessing"
RECORDED_PREPROCESSING, GPU_PREPROCESSING, KNOWN_FILE = "recorded_preprocessing", "gpu_preprocessing", "known_file"

taken: ContextVar[set[str] | None] = ContextVar("the shortcuts of the encoder call that is being timed", default=None)


def took(shortcut: str) -> None:
    """Note that the current call of the encoder has taken `shortcut`."""
    if (shortcuts := taken.get()) is not None:
        shortcuts.add(shortcut)
