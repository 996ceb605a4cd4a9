"""Time vLLM's processors in the front end, stock and patched, and print a table of docs/performance.md.

Run it on an idle machine. With --unrecorded, or beside a vLLM that can't record, it times Pillow's fast paths alone.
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
    "internvl_chat": "InternVL",
    "llava_onevision": "Llava-OneVision",
    "pixtral": "Pixtral",
    "deepseek_vl2": "DeepSeek-VL2",
    "deepseek_ocr": "DeepSeek-OCR",
    "smolvlm": "SmolVLM",
}
UNRECORDED = "qwen3_vl", "gemma3", "llava_onevision", "deepseek_vl2"
# A size, and whether it is another in each call.
COLUMNS = [(size, False) for size in ((224, 224), (1280, 960), (4032, 3024))] + [
    ((448, 448), True),
    ((1280, 960), True),
]
PROCESSES, WARM_UP, CALLS = 7, 2, 3
photograph = functools.cache(images.photograph)


@functools.cache
def processor_of(family: str, is_recorded: bool) -> Processor:
    processor = Processor(family)
    if is_recorded:
        processor.start_recording()
    return processor


def milliseconds(family: str, is_recorded: bool, size: tuple[int, int], more: int, is_stock: bool) -> float:
    """The image comes with a file's bytes, as from a server's decoder, so that those are hashed."""
    processor, image = processor_of(family, is_recorded), photograph(*size).crop((0, 0, size[0] - more, size[1]))
    if not processor.is_old:
        from vllm.multimodal.media import MediaWithBytes

        image = MediaWithBytes(image, bytes(size[0] * size[1] // 4))
    start = time.perf_counter()
    (processor.recorded if is_recorded and not is_stock else processor)(image)
    return (time.perf_counter() - start) * 1000


def pairs(family: str, is_recorded: bool, size: tuple[int, int], varies: bool) -> list[list[float]]:
    """Two new processes take turns call by call, so that a change in the machine's speed meets both."""
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1, vlm_tp_patch.uninstall) as off, fork.Pool(1) as on:
        jobs = [(family, is_recorded, size, number * varies) for number in range(WARM_UP + CALLS)]
        return [[side.apply(milliseconds, (*job, side is off)) for side in (off, on)] for job in jobs][WARM_UP:]


def row(family: str, is_recorded: bool) -> str:
    """The mean of many processes, because glibc keeps freed pages in some and faults them in again in others."""
    processor_of(family, is_recorded)
    cells = []
    for size, varies in COLUMNS[: None if is_recorded else 3]:
        photograph(*size)
        times = [pair for _ in range(PROCESSES) for pair in pairs(family, is_recorded, size, varies)]
        stock, patched = map(statistics.mean, zip(*times))
        cells.append(f"{stock:.1f} → {patched:.1f}, **{stock / patched:.2f}x**")
    return f"| {FAMILIES[family]} | {' | '.join(cells)} |"


if __name__ == "__main__":
    from preparation import row as importable_row

    is_old = environment.release() < (0, 10)
    is_recorded = sys.argv[1:] != ["--unrecorded"] and not is_old
    env = {**ENV, environment.RECORDS: "", "VLM_TP_PATCH_THREADS": str(cores.spare(1, 1))}  # a server writes no records
    titles = ["{}x{}".format(*size) + ", new" * varies for size, varies in COLUMNS[: None if is_recorded else 3]]
    print(f"| Processor | {' | '.join(titles)} |\n" + "| --- " * (len(titles) + 1) + "|")
    for name in FAMILIES if is_recorded else UNRECORDED[is_old:]:
        print(process.call(importable_row, name, is_recorded, env=env).value, flush=True)
