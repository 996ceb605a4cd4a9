"""Time vLLM's processors with and without image-preparation, and print the table of docs/performance.md.

Run it beside vLLM 0.35, on an idle machine.
"""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path

from vlm_tp_patch.harness import images, process
from vlm_tp_patch.prepare import cores

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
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
TURNS, CALLS = 3, 5


def milliseconds(family: str) -> list[list[float]]:
    processor, times = Processor(family), []
    for size in SIZES:
        times.append([])
        photograph = images.photograph(*size)
        for _ in range(2 + CALLS):
            image, start = photograph.copy(), time.perf_counter()
            processor(image)
            times[-1].append((time.perf_counter() - start) * 1000)
    return [own[2:] for own in times]


def row(family: str) -> str:
    from preparation import milliseconds  # under a name that the other process can import

    sides = {"VLM_TP_PATCH": "0"}, {"VLM_TP_PATCH_THREADS": str(cores.spare(1, 1))}
    turns = [[process.call(milliseconds, family, env={**ENV, **env}).value for env in sides] for _ in range(TURNS)]
    cells = []
    for size in range(len(SIZES)):
        stock, patched = (statistics.median(t for turn in turns for t in turn[side][size]) for side in (0, 1))
        cells.append(f"{stock:.1f} → {patched:.1f}, **{stock / patched:.2f}x**")
    return f"| {FAMILIES[family]} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Processor |" + "".join(f" {width}x{height} |" for width, height in SIZES))
    print("| --- " * (len(SIZES) + 1) + "|")
    for name in FAMILIES:
        print(row(name), flush=True)
