"""Time vLLM's processors with and without image-preparation, and print the table of docs/performance.md.

Run it beside the newest vLLM, on an idle machine.
"""

from __future__ import annotations

import functools
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import vlm_tp_patch
from vlm_tp_patch.harness import environment, images, process
from vlm_tp_patch.preprocess import cores

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/helpers"))
from processors import ENV, Processor

FAMILIES = {
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "gemma3": "Gemma 3",
    "internvl": "InternVL",
    "llava_onevision": "Llava-OneVision",
    "pixtral": "Pixtral",
    "deepseek_vl2": "DeepSeek-VL2",
    "smolvlm": "SmolVLM",
}
SIZES = ((224, 224), (1280, 960), (4032, 3024))
PROCESSES, WARM_UP, CALLS = 15, 2, 2
processor_of, photograph = functools.cache(Processor), functools.cache(images.photograph)


def milliseconds(family: str, size: tuple[int, int]) -> float:
    processor, image = processor_of(family), photograph(*size).copy()
    start = time.perf_counter()
    processor(image)
    return (time.perf_counter() - start) * 1000


def pairs(family: str, size: tuple[int, int]) -> list[list[float]]:
    """Two new processes take turns call by call, so that a change in the machine's speed meets both."""
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1, vlm_tp_patch.uninstall) as off, fork.Pool(1) as on:
        times = [[side.apply(milliseconds, (family, size)) for side in (off, on)] for _ in range(WARM_UP + CALLS)]
    return times[WARM_UP:]


def row(family: str) -> str:
    """The mean of many processes, because glibc keeps freed pages in some and faults them in again in others."""
    processor_of(family)
    cells = []
    for size in SIZES:
        photograph(*size)
        stock, patched = map(statistics.mean, zip(*(pair for _ in range(PROCESSES) for pair in pairs(family, size))))
        cells.append(f"{stock:.1f} → {patched:.1f}, **{stock / patched:.2f}x**")
    return f"| {FAMILIES[family]} | {' | '.join(cells)} |"


if __name__ == "__main__":
    from preparation import row as importable_row

    env = {**ENV, environment.RECORDS: "", "VLM_TP_PATCH_THREADS": str(cores.spare(1, 1))}  # a server writes no records
    print("| Processor |" + "".join(f" {width}x{height} |" for width, height in SIZES))
    print("| --- " * (len(SIZES) + 1) + "|")
    for name in FAMILIES:
        print(process.call(importable_row, name, env=env).value, flush=True)
