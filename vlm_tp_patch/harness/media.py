"""Generated videos and sounds, in the format that vLLM's `LLM` takes."""

from __future__ import annotations

from typing import Any

from .images import pattern

SAMPLING_RATE = 16000


def video(width: int, height: int, count: int, seed: int) -> tuple[Any, dict[str, Any]]:
    """Return `count` frames that all differ, and what vLLM's decoder would say of them."""
    import numpy as np

    frames = np.stack([np.asarray(pattern(width, height, 100 * seed + frame)) for frame in range(count)])
    facts = {"fps": 2.0, "duration": count / 2, "total_num_frames": count, "frames_indices": list(range(count))}
    return frames, {**facts, "video_backend": "opencv", "do_sample_frames": False}


def sound(seconds: float, seed: int) -> tuple[Any, int]:
    """Return noise under a tone whose pitch goes by `seed`, and the sampling rate."""
    import numpy as np

    times = np.arange(int(SAMPLING_RATE * seconds)) / SAMPLING_RATE
    samples = 0.3 * np.sin(2 * np.pi * 200 * (seed + 1) * times) + np.random.default_rng(seed).normal(
        0, 0.05, len(times)
    )
    return samples.astype(np.float32), SAMPLING_RATE
